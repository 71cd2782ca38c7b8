#pragma once

#include "services/client/compile/build_plan.h"
#include "services/client/compile/cxx_command.h"
#include "services/contracts/compile/installation.h"

namespace stoker::compile {

/// Adds the command's link to `plan`. It finds each object and library as the linker would, and
/// makes an input of each one that is not part of the toolchain. An error says why the link cannot
/// be cached.
Status plan_link(const Requester& requester, const Installation& gcc, const CxxCommand& command,
                 BuildPlan& plan);

}  // namespace stoker::compile
