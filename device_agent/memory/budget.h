#pragma once

#include <memory>
#include <utility>

#include "common/bytes.h"
#include "common/fd.h"

namespace stoker::agent {

struct Budget {
  Bytes limit;
  Bytes used{};

  Bytes available() const { return used < limit ? limit - used : Bytes{}; }
};

/// Counts against a budget for as long as it lives.
class Charge {
 public:
  Charge() = default;
  Charge(std::shared_ptr<Budget> budget, Bytes size) : budget_(std::move(budget)), size_(size) {
    budget_->used += size_;
  }
  Charge(Charge&&) noexcept = default;
  Charge& operator=(Charge&& other) noexcept {
    std::swap(budget_, other.budget_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Charge() {
    if (budget_) {
      budget_->used -= size_;
    }
  }

 private:
  std::shared_ptr<Budget> budget_;
  Bytes size_;
};

/// One allocation of a back end. The supervisor holds it by descriptor and never maps it.
struct Memory {
  Fd descriptor;
  Bytes size;
  Charge on_device{};
  Charge as_published{};
};

/// Where an allocator gets its segments.
class MemorySource {
 public:
  virtual ~MemorySource() = default;
  /// Rounds up to what the device can allocate. The size must be below 2^63.
  virtual Bytes round_up(Bytes size) const = 0;
  virtual Result<std::shared_ptr<Memory>> reserve(Bytes size) = 0;
};

}  // namespace stoker::agent
