#pragma once

#include <string>

#include "services/client/compile/build_plan.h"
#include "services/contracts/compile/glsl_installation.h"
#include "services/contracts/compile/glsl_options.h"

namespace stoker::compile {

/// Plans the build of the shader at the path `source`. An error says why it cannot be cached.
Result<BuildPlan> plan_glsl(const Requester& requester, const Installation& glsl,
                            const GlslOptions& options, const std::string& source);

}  // namespace stoker::compile
