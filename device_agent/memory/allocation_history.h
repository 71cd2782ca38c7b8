#pragma once

#include <deque>
#include <string>
#include <string_view>

#include "common/bytes.h"
#include "common/clock.h"

namespace stoker::agent {

/// The latest things that an allocator did, oldest first.
class AllocationHistory {
 public:
  static constexpr std::size_t kLength = 1024;

  struct Record {
    const char* action;
    Bytes size;
    uint64_t buffer;
    std::string label;
    Duration time;
  };

  explicit AllocationHistory(const Clock& clock) : clock_(clock), start_(clock.now()) {}

  void add(const char* action, Bytes size, uint64_t buffer = 0, std::string label = {}) {
    if (records_.size() == kLength) {
      records_.pop_front();
    }
    records_.push_back({action, size, buffer, std::move(label), clock_.now() - start_});
  }

  const std::deque<Record>& records() const { return records_; }

 private:
  const Clock& clock_;
  const Instant start_;
  std::deque<Record> records_;
};

}  // namespace stoker::agent
