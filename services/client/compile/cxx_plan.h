#pragma once

#include <span>
#include <string>
#include <vector>

#include "services/client/compile/cxx_command.h"
#include "services/client/compile/plan.h"
#include "services/contracts/compile/installation.h"

namespace stoker::compile {

struct CxxPlan {
  Plan plan;
  CxxCommand command;
  /// The headers that its dependency file names. Empty unless the command asks for one.
  Manifest dependencies;

  /// What the command's -MD would write, save that it lists every header that could be read.
  std::string depfile() const;
};

/// Turns a compiler's command line into a build. An error says why it cannot be keyed soundly.
Result<CxxPlan> plan_cxx(const Requester& requester, std::span<const std::string> arguments);

}  // namespace stoker::compile
