#pragma once

#include <string>
#include <vector>

#include "services/client/compile/installation.h"
#include "services/client/compile/plan.h"

namespace stoker::compile {

/// One Triton installation, by absolute paths with no links in them.
struct TritonPaths {
  std::string python;
  /// The program that Python runs as a worker. It ships with the `stoker` package.
  std::string worker;
  std::string package;
  std::string ptxas;

  static Result<TritonPaths> of(const ToolchainName& name);
  /// Starts a worker.
  std::vector<std::string> command() const;
};

/// The digest covers the worker, ptxas, and Triton's Python and native code.
Result<Installation> survey_triton(Launcher& launcher, const Memo& memo, const TritonPaths& paths);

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
