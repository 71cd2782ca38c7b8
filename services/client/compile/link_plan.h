#pragma once

#include "services/client/compile/cxx_command.h"
#include "services/client/compile/plan.h"
#include "services/contracts/compile/installation.h"

namespace stoker::compile {

/// Finds each file that the command's link would read, as the linker would, and adds to `plan`
/// those that are not the toolchain's own.
Status plan_link(const Requester& requester, const Installation& gcc, const CxxCommand& command,
                 Plan& plan);

}  // namespace stoker::compile
