#pragma once

#include <sstream>
#include <stdexcept>

#include "stoker/backend.h"

namespace stoker::vulkan {

/// How anything in this plug-in fails. It is caught at the edge of the ABI.
class Failure : public std::runtime_error {
 public:
  /// The message is the parts, one after another.
  template <class... Parts>
  explicit Failure(StokerStatus code, const Parts&... parts)
      : std::runtime_error((std::ostringstream() << ... << parts).str()), status(code) {}

  StokerStatus status;
};

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw Failure(STOKER_INVALID_ARGUMENT, parts...);
}

/// Fills a text member of the ABI, cutting what does not fit.
template <std::size_t kSize>
void copy_text(char (&to)[kSize], std::string_view text) {
  to[text.copy(to, kSize - 1)] = '\0';
}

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
