#pragma once

#include <cstdint>
#include <mutex>

#include "services/contracts/device/cuda_driver.h"

namespace stoker::cuda {

/// Turns one context's timed events into nanoseconds. The driver gives only differences, as floats
/// of milliseconds, so the clock keeps a recent event to measure from. Thread-safe.
class EventClock {
 public:
  /// When the event, which must have completed, was reached. The clock may keep it, and then
  /// leaves another in its place, or null.
  Result<int64_t> read(EventHandle& event);

 private:
  std::mutex mutex_;
  EventHandle origin_ = nullptr;
  int64_t origin_nanoseconds_ = 0;
};

}  // namespace stoker::cuda
