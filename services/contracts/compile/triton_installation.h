#pragma once

#include <string>
#include <vector>

#include "services/contracts/compile/installation.h"

namespace stoker::compile {

/// The parts of one Triton installation, as absolute paths with no symbolic links in them.
struct TritonPaths {
  std::string python;
  /// The program that Python runs as a worker. It ships with the `stoker` package.
  std::string worker;
  /// The directory of the `triton` package.
  std::string package;
  std::string ptxas;

  /// Reads the paths from a toolchain's hints. `InvalidArgument` if they are not Triton's.
  static Result<TritonPaths> of(const ToolchainName& name);
  /// Returns the command that starts a worker.
  std::vector<std::string> command() const;
};

/// Identifies an installation. The digest covers the worker, ptxas, and Triton's Python and native
/// code.
Result<Installation> identify_triton(Launcher& launcher, const Memo& memo,
                                     const TritonPaths& paths);

}  // namespace stoker::compile
