#pragma once

#include <span>
#include <string>
#include <vector>

#include "services/client/compile/build_plan.h"
#include "services/client/compile/cxx_command.h"
#include "services/contracts/compile/installation.h"

namespace stoker::compile {

/// The plan for a C++ command, with what is needed to write its output files afterwards.
struct CxxPlan {
  BuildPlan plan;
  CxxCommand command;
  /// The headers to name in the dependency file. Empty unless the command asks for one.
  InputManifest dependencies;

  /// Returns the dependency file that the command's -MD would write. Unlike GCC's, it lists every
  /// header that could be read, including those in branches of an `#if` that were not taken.
  std::string depfile() const;
};

/// Plans the build for the arguments that follow the compiler's name. An error says why the command
/// cannot be cached, and means that the caller should run the real compiler.
Result<CxxPlan> plan_cxx(const Requester& requester, std::span<const std::string> arguments);

}  // namespace stoker::compile
