#pragma once

#include <exception>
#include <future>
#include <stdexcept>
#include <type_traits>

#include "common/result.h"

/// Stoker's own code returns errors, but its libraries throw when the system refuses them memory or
/// a thread. These functions keep such a refusal from ending the process.
namespace stoker {

/// Turns an exception into an error: `OutOfMemory` for a refused allocation, `Overloaded` for a
/// refused thread or descriptor, and `Internal` for one that is not the system's.
Error error_of_exception(const std::exception& thrown);

/// Calls `work`, which returns nothing or a `Result`, and returns what it throws as an error. A
/// `std::logic_error` is a mistake in the program and not a refusal, so it passes through.
template <class Work>
auto catching(const Work& work) {
  using Returned = std::invoke_result_t<const Work&>;
  using Outcome = std::conditional_t<std::is_void_v<Returned>, Status, Returned>;
  try {
    if constexpr (std::is_void_v<Returned>) {
      work();
      return Outcome();
    } else {
      return work();
    }
  } catch (const std::future_error& abandoned) {
    // The task that should have fulfilled the promise was itself ended by a refusal.
    return Outcome(error_of_exception(abandoned));
  } catch (const std::logic_error&) {
    throw;
  } catch (const std::exception& thrown) {
    return Outcome(error_of_exception(thrown));
  }
}

/// Says on standard error, which is a daemon's log, that a task ended early. Allocates nothing.
void report_abandoned_task(const Error& why);

/// Runs a task that has no caller to return an error to, and logs what it throws. A request that
/// the task held fails when the task is destroyed.
template <class Task>
void run_or_report(const Task& task) {
  if (const Status ran = catching(task); !ran) {
    report_abandoned_task(ran.error());
  }
}

}  // namespace stoker
