#pragma once

#include <functional>
#include <future>

#include "common/clock.h"
#include "common/result.h"

namespace stoker::rpc {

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

/// `Cancelled` if this thread's scope says to give up.
Status check_interrupt();

/// Waits for a future or shared future of a `Result`, unless interrupted.
template <class Future>
auto await(Future future) -> std::remove_cvref_t<decltype(future.get())> {
  while (future.wait_for(kInterruptPeriod) == std::future_status::timeout) {
    STOKER_TRY(check_interrupt());
  }
  return future.get();
}

}  // namespace stoker::rpc
