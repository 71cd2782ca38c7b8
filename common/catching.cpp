#include "common/catching.h"

#include <cstdio>
#include <system_error>

namespace stoker {

Error error_of_exception(const std::exception& thrown) {
  try {
    if (const auto* refusal = dynamic_cast<const std::system_error*>(&thrown)) {
      // The standard library throws this number only when it cannot start a thread.
      return refusal->code() == std::errc::resource_unavailable_try_again
                 ? Error{Code::kOverloaded,
                         "cannot start a thread; raise the limit on processes (ulimit -u, or a "
                         "container's pids.max) or on memory"}
                 : system_error(refusal->code().value(), thrown.what());
    }
    if (dynamic_cast<const std::bad_alloc*>(&thrown) == nullptr) {
      return {Code::kInternal, thrown.what()};
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it is reported below.
  }
  // This message fits in a string's inline buffer, so making it allocates nothing.
  return {Code::kOutOfMemory, "out of memory"};
}

void report_abandoned_task(const Error& why) {
  (void)std::fprintf(stderr, "stoker: a task was abandoned: %s\n", why.message.c_str());
}

}  // namespace stoker
