#pragma once

#include <span>
#include <string>
#include <vector>

#include "services/client/compile/source_plan.h"

namespace stoker::compile {

/// Whether a compiler's command is nvcc, judging by its name.
bool is_nvcc(const std::vector<std::string>& compiler);

/// Plans the build for the arguments that follow nvcc's name. Since the headers are those that any
/// branch could include, they cover the pass for the host and those for every architecture. An
/// error says why the build cannot be cached.
Result<CxxPlan> plan_nvcc(const Requester& requester, const Path& program,
                          std::span<const std::string> arguments);

}  // namespace stoker::compile
