#pragma once

#include <string>
#include <string_view>

#include "common/result.h"
#include "stoker/backend.h"

namespace stoker::agent {

/// The function tables of the built-in back ends, which last as long as the process.
const StokerBackend* cpu_backend();
const StokerBackend* cuda_backend();

/// Returns the back end that `source` names: "cpu", "cuda", or the path of a plug-in, which then
/// stays loaded. `InvalidArgument` if the plug-in cannot be loaded, and `Unsupported` if it is
/// incomplete or was built for another major version of the ABI.
Result<const StokerBackend*> load_backend(const std::string& source);

/// Converts a result of the C ABI to Stoker's own.
Status to_status(StokerStatus status, const StokerError& error);

/// Calls a back end's function, supplies its last parameter (the `StokerError`), and converts the
/// result.
template <class Function, class... Args>
Status invoke(Function function, Args... args) {
  StokerError error;
  error.message[0] = '\0';
  return to_status(function(args..., &error), error);
}

/// Fills a text field of an ABI structure. Text that does not fit is cut off.
template <std::size_t kSize>
void copy_text(char (&to)[kSize], std::string_view text) {
  to[text.copy(to, kSize - 1)] = '\0';
}

/// Stores `message` in `error` and returns `status`, so that a built-in back end can fail in one
/// statement.
inline StokerStatus refuse(StokerStatus status, StokerError* error, std::string_view message) {
  copy_text(error->message, message);
  return status;
}

}  // namespace stoker::agent
