#pragma once

#include <memory>
#include <utility>

#include "common/bytes.h"
#include "common/fd.h"

namespace stoker::agent {

/// A limit on memory, and how much is charged against it. Nothing here enforces the limit, so check
/// `available` before making a `Charge`. Not thread-safe.
struct Budget {
  Bytes limit;
  Bytes used{};

  Bytes available() const { return used < limit ? limit - used : Bytes{}; }
};

/// Counts `size` against a budget until the charge is destroyed.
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

/// One allocation of a back end. The supervisor holds it only by descriptor and never maps it.
/// Destroying this closes the descriptor and ends the charges.
struct Memory {
  Fd descriptor;
  Bytes size;
  /// The charge against the device's `agent.memory_limit`.
  Charge on_device{};
  /// For a published tensor, the further charge against `agent.published_limit`.
  Charge as_published{};
};

/// Where an allocator gets its segments: a device, or a fake in tests.
class MemorySource {
 public:
  virtual ~MemorySource() = default;
  /// Rounds a size, which must be below 2^63, up to one that the device can allocate.
  virtual Bytes round_up(Bytes size) const = 0;
  /// Allocates a size that `round_up` returned. `OutOfMemory` if there is no room.
  virtual Result<std::shared_ptr<Memory>> reserve(Bytes size) = 0;
};

}  // namespace stoker::agent
