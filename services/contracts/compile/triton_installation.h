#pragma once

#include <string>
#include <vector>

#include "services/contracts/compile/installation.h"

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
Result<Installation> identify_triton(Launcher& launcher, const Memo& memo,
                                     const TritonPaths& paths);

}  // namespace stoker::compile
