#pragma once

#include <map>
#include <memory>

#include "common/process/subprocess.h"

namespace stoker::cli {

/// The children of this process: those that it starts, and the orphans of their descendants, which
/// the kernel gives to it from the moment that this is made. Destroying it kills those that it
/// started.
class Children {
 public:
  Children();

  Result<pid_t> start(const Command& command);
  /// Reaps every child that has ended, and returns how each did.
  std::map<pid_t, ExitStatus> reap();

 private:
  std::map<pid_t, std::unique_ptr<Process>> started_;
};

}  // namespace stoker::cli
