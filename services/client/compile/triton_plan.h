#pragma once

#include <string>
#include <vector>

#include "services/client/compile/build_plan.h"
#include "services/contracts/compile/triton_installation.h"

namespace stoker::compile {

/// A kernel that Triton's front end has turned into IR. The front end runs the user's Python, so it
/// ran in the user's process. The IR holds everything that it read there, so the rest can run in
/// the pool.
struct TritonKernel {
  std::string name;
  std::string ir;
  /// Options for the worker. They go into the cache key, but only the worker interprets them.
  std::vector<std::string> flags;
  /// The paths of bitcode files to link. The worker sees each as a file named by its index here.
  std::vector<std::string> libraries;
};

/// Plans the kernel's build. An error says why it cannot be cached.
Result<BuildPlan> plan_triton(const Requester& requester, const TritonPaths& paths,
                              TritonKernel kernel);

}  // namespace stoker::compile
