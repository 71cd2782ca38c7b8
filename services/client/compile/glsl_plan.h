#pragma once

#include <string>

#include "services/client/compile/glsl_options.h"
#include "services/client/compile/installation.h"
#include "services/client/compile/plan.h"

namespace stoker::compile {

/// `program` is a stoker-glsl. The digest covers it and the libraries that it loads.
Result<Installation> survey_glsl(Launcher& launcher, const Memo& memo, const Path& program);

/// The one in `programs`, or else on the requester's PATH.
Result<Installation> find_glsl(const Requester& requester, const Path& programs);

/// An error says why the job cannot be keyed soundly.
Result<Plan> plan_glsl(const Requester& requester, const Installation& glsl,
                       const GlslOptions& options, const std::string& source);

}  // namespace stoker::compile
