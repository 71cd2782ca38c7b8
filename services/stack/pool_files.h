#pragma once

#include <string>
#include <string_view>

#include "services/stack/home.h"

namespace stoker::compile {

/// While this file is in a home's run directory, its pool is taken to be down.
inline constexpr std::string_view kTroubleFile = "compile.trouble";

/// Where a pool that has no sandbox says so, for the commands that people run to pass on.
inline Path sandbox_warning_file(const Home& home) {
  return home.endpoint(Daemon::kCompile).directory / "compile.unconfined";
}

/// A line to print, or nothing.
inline std::string sandbox_warning(const Home& home) {
  const auto text = read_file(local_file_system(), sandbox_warning_file(home), kibibytes(64));
  return text ? *text : "";
}

}  // namespace stoker::compile
