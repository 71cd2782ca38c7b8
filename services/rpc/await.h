#pragma once

#include <future>

#include "common/interrupt.h"

namespace stoker::rpc {

using stoker::check_interrupt;
using stoker::InterruptScope;
using stoker::kInterruptPeriod;

/// Waits for a future or shared future of a `Result`, unless interrupted.
template <class Future>
auto await(Future future) -> std::remove_cvref_t<decltype(future.get())> {
  while (future.wait_for(kInterruptPeriod) == std::future_status::timeout) {
    STOKER_TRY(check_interrupt());
  }
  return future.get();
}

}  // namespace stoker::rpc
