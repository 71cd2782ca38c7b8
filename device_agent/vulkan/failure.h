#pragma once

#include <sstream>
#include <stdexcept>

#include "stoker/backend.h"

namespace stoker::vulkan {

/// The exception by which everything in this plug-in fails. `attempt` turns it into a status before
/// it can cross the C ABI.
class Failure : public std::runtime_error {
 public:
  /// The message is made by streaming the parts one after another.
  template <class... Parts>
  explicit Failure(StokerStatus code, const Parts&... parts)
      : std::runtime_error((std::ostringstream() << ... << parts).str()), status(code) {}

  StokerStatus status;
};

/// Throws a `STOKER_INVALID_ARGUMENT` failure, which says that the request is at fault.
template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw Failure(STOKER_INVALID_ARGUMENT, parts...);
}

/// Fills a text field of an ABI structure. Text that does not fit is cut off.
template <std::size_t kSize>
void copy_text(char (&to)[kSize], std::string_view text) {
  to[text.copy(to, kSize - 1)] = '\0';
}

/// Runs `work`, and converts a `Failure` or an allocation failure to the ABI's status and error.
template <class Work>
StokerStatus attempt(StokerError* error, const Work& work) {
  try {
    work();
    return STOKER_OK;
  } catch (const Failure& failure) {
    copy_text(error->message, failure.what());
    return failure.status;
  } catch (const std::bad_alloc&) {
    copy_text(error->message, "the executor is out of memory; raise agent.executor_memory");
    return STOKER_OUT_OF_MEMORY;
  }
}

}  // namespace stoker::vulkan
