#pragma once

#include <span>
#include <string>
#include <vector>

#include "services/client/compile/source_plan.h"

namespace stoker::compile {

/// Plans the build for the arguments that follow the name of GCC, Clang or nvcc. `compiler` is the
/// command that runs it, starting with a full path. An error says why the build cannot be cached,
/// and means that the caller should run the real compiler.
Result<CxxPlan> plan_cxx(const Requester& requester, const std::vector<std::string>& compiler,
                         std::span<const std::string> arguments);

/// Does the same for `real_compiler`.
Result<CxxPlan> plan_cxx(const Requester& requester, std::span<const std::string> arguments);

}  // namespace stoker::compile
