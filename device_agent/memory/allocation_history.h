#pragma once

#include <deque>
#include <string>
#include <string_view>

#include "common/bytes.h"
#include "common/clock.h"

namespace stoker::agent {

/// The last `kLength` things that an allocator did, oldest first, for `memory_stats` and for
/// out-of-memory errors. The clock must outlive it. Not thread-safe.
class AllocationHistory {
 public:
  static constexpr std::size_t kLength = 1024;

  struct Record {
    /// A string literal: "allocate", "free" or "refuse" for a buffer, and "reserve" or "release"
    /// for a segment.
    const char* action;
    Bytes size;
    /// The buffer's serial number, or 0 if the record is not about an existing buffer.
    uint64_t buffer;
    std::string label;
    /// The time since the history was created.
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
