#pragma once

#include <functional>

#include "common/clock.h"
#include "common/result.h"

namespace stoker {

/// While one of these lives, long waits on its thread ask `check` now and then whether to give up.
/// That is how Ctrl-C reaches a Python program that is blocked in the client.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<bool()> check);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  std::function<bool()> check_;
  const std::function<bool()>* outer_;
};

/// How often a waiting thread should call `check_interrupt`.
inline constexpr Duration kInterruptPeriod = 100ms;

/// Returns `Cancelled` if this thread's innermost `InterruptScope` says to give up.
Status check_interrupt();

/// Sleeps for `wait`, or returns `Cancelled` early if this thread is interrupted.
Status sleep_unless_interrupted(Duration wait);

}  // namespace stoker
