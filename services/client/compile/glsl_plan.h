#pragma once

#include <string>

#include "services/client/compile/plan.h"
#include "services/contracts/compile/glsl_installation.h"
#include "services/contracts/compile/glsl_options.h"

namespace stoker::compile {

/// An error says why the build cannot be keyed soundly.
Result<Plan> plan_glsl(const Requester& requester, const Installation& glsl,
                       const GlslOptions& options, const std::string& source);

}  // namespace stoker::compile
