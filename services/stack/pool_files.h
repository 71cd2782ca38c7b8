#pragma once

#include <string>
#include <string_view>

#include "services/stack/home.h"

namespace stoker::compile {

/// While this file is in a home's run directory, its pool is taken to be down.
inline constexpr std::string_view kTroubleFile = "compile.trouble";

/// Returns the file in which a pool without a sandbox leaves a warning. Commands that people run
/// print it, since nobody may be reading the pool's log.
inline Path sandbox_warning_file(const Home& home) {
  return home.endpoint(Daemon::kCompile).directory / "compile.unconfined";
}

/// Returns that warning, or an empty string if there is none.
inline std::string sandbox_warning(const Home& home) {
  const auto text = read_file(local_file_system(), sandbox_warning_file(home), kibibytes(64));
  return text ? *text : "";
}

}  // namespace stoker::compile
