#pragma once

#include <string>

#include "services/stack/home.h"

namespace stoker::compile {

/// Where the pool and its clients keep their `Memo`, which they share.
inline Path memo_directory(const Home& home) {
  return home.data_directory(Daemon::kCompile) / "memo";
}

/// A pool that runs without a sandbox writes a warning to this file. Nobody sees a private daemon's
/// log, so the commands that people run print the warning for it.
inline Path sandbox_warning_file(const Home& home) {
  return home.endpoint(Daemon::kCompile).directory / "compile.unconfined";
}

/// That warning, as a line to print. Empty if there is none.
inline std::string sandbox_warning(const Home& home) {
  const auto text = read_file(local_file_system(), sandbox_warning_file(home), kibibytes(64));
  return text ? *text : "";
}

}  // namespace stoker::compile
