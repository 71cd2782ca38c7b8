#pragma once

#include <string>
#include <string_view>

#include "common/result.h"
#include "stoker/backend.h"

namespace stoker::agent {

const StokerBackend* cpu_backend();
const StokerBackend* cuda_backend();

/// `source` is the name of a built-in back end, or the path of a plug-in, which stays loaded.
/// `Unsupported` if it was built for another version of the ABI.
Result<const StokerBackend*> load_backend(const std::string& source);

Status to_status(StokerStatus status, const StokerError& error);

/// Calls a function of a back end whose last parameter is the error.
template <class Function, class... Args>
Status invoke(Function function, Args... args) {
  StokerError error;
  error.message[0] = '\0';
  return to_status(function(args..., &error), error);
}

/// Fills a text member of the ABI, cutting what does not fit.
template <std::size_t kSize>
void copy_text(char (&to)[kSize], std::string_view text) {
  to[text.copy(to, kSize - 1)] = '\0';
}

/// How a built-in back end fails.
inline StokerStatus refuse(StokerStatus status, StokerError* error, std::string_view message) {
  copy_text(error->message, message);
  return status;
}

}  // namespace stoker::agent
