#pragma once

#include <string>
#include <vector>

#include "services/client/compile/plan.h"
#include "services/contracts/compile/triton_installation.h"

namespace stoker::compile {

/// A kernel that Triton's front end has turned into IR. That needs the user's Python, and so ran in
/// the user's process; the IR holds all that it read there.
struct TritonKernel {
  std::string name;
  std::string ir;
  /// For the worker, which alone gives them a meaning.
  std::vector<std::string> flags;
  /// Bitcode to link. The worker finds each under its index.
  std::vector<std::string> libraries;
};

Result<Plan> plan_triton(const Requester& requester, const TritonPaths& paths, TritonKernel kernel);

}  // namespace stoker::compile
