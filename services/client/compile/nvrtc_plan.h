#pragma once

#include <string>
#include <vector>

#include "services/client/compile/build_plan.h"
#include "services/contracts/compile/nvrtc_installation.h"
#include "stoker/compiler.h"

namespace stoker::compile {

/// Returns the options for `stoker-nvrtc`, which follow the source on its command line.
std::vector<std::string> nvrtc_flags(const Installation& nvrtc, const BuildRequest& request);

/// Plans the build of the file at the path `source`, with `flags` from `nvrtc_flags`. An error says
/// why it cannot be cached.
Result<BuildPlan> plan_nvrtc(const Requester& requester, const Installation& nvrtc,
                             const std::vector<std::string>& flags, const std::string& source);

}  // namespace stoker::compile
