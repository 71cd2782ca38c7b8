#include "device_agent/backends/cuda/event_clock.h"

#include <cmath>
#include <utility>

#include "common/clock.h"

namespace stoker::cuda {
namespace {

/// Up to this difference, a float's rounding error is smaller than a tick of the GPU's timer.
constexpr float kPreciseMilliseconds = 1000;

}  // namespace

Result<int64_t> EventClock::read(EventHandle& event) {
  const std::scoped_lock lock(mutex_);
  if (origin_ == nullptr) {
    // Start from the host's clock, so that events can still be compared after the executor has been
    // replaced.
    origin_nanoseconds_ = Duration(std::chrono::steady_clock::now().time_since_epoch()).count();
    std::swap(origin_, event);
    return origin_nanoseconds_;
  }
  float milliseconds = 0;
  STOKER_TRY(driver().cuEventElapsedTime(&milliseconds, origin_, event));
  const int64_t nanoseconds = origin_nanoseconds_ + std::llround(double{milliseconds} * 1e6);
  if (milliseconds > kPreciseMilliseconds) {
    origin_nanoseconds_ = nanoseconds;
    std::swap(origin_, event);
  }
  return nanoseconds;
}

}  // namespace stoker::cuda
