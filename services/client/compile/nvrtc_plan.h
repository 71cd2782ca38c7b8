#pragma once

#include <string>
#include <vector>

#include "services/client/compile/plan.h"
#include "services/contracts/compile/nvrtc_installation.h"
#include "stoker/compiler.h"

namespace stoker::compile {

/// What follows the library and the output in the command line of stoker-nvrtc, but for the source.
std::vector<std::string> nvrtc_flags(const Installation& nvrtc, const BuildRequest& request);

/// An error says why the build cannot be keyed soundly.
Result<Plan> plan_nvrtc(const Requester& requester, const Installation& nvrtc,
                        const std::vector<std::string>& flags, const std::string& source);

}  // namespace stoker::compile
