#pragma once

#include <thread>

#include "common/clock.h"
#include "common/result.h"

namespace stoker::checkpoint {

/// Whether an error says that stored bytes are wrong or missing. Any other error in reading says
/// nothing about the step, which must then be neither passed over nor removed.
inline bool is_damage(const Error& error) {
  return error.code == Code::kCorrupt || error.code == Code::kNotFound;
}

/// Calls `read` up to four times in half a second, for as long as it fails with an error that may
/// be transient, as on a soft NFS mount. An object store's requests have retries of their own.
template <class Read>
auto with_retries(const Read& read) -> decltype(read()) {
  for (Duration pause = 20ms;; pause *= 4) {
    auto result = read();
    const Code code = result ? Code::kInternal : result.error().code;
    const bool is_transient = code == Code::kStorageError || code == Code::kTimeout ||
                              code == Code::kUnavailable || code == Code::kOverloaded;
    if (!is_transient || pause > 500ms) {
      return result;
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace stoker::checkpoint
