#pragma once

#include <cstdint>
#include <mutex>

#include "services/contracts/device/cuda_driver.h"

namespace stoker::cuda {

/// Converts one context's timed events to nanoseconds on a common clock. The driver gives only the
/// difference between two events, as a float of milliseconds that loses precision as it grows, so
/// the clock keeps a recent event to measure from. Thread-safe.
class EventClock {
 public:
  /// Returns the time at which the GPU reached `event`, which must have completed. The clock may
  /// take the event as its new origin. It then sets `event` to the previous origin, which the
  /// caller may reuse, or to null.
  Result<int64_t> read(EventHandle& event);

 private:
  std::mutex mutex_;
  EventHandle origin_ = nullptr;
  int64_t origin_nanoseconds_ = 0;
};

}  // namespace stoker::cuda
