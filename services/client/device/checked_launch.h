#pragma once

#include <span>

#include "services/client/device/handles.h"

namespace stoker::agent {

/// A launch that has passed every check, ready for the queue.
struct CheckedLaunch {
  QueuedCommand command;
  Holds holds;
};

/// Checks the count, types, ranges and owners of the arguments, and the grid. `options.stream` is
/// not looked at.
Result<CheckedLaunch> check_launch(const Kernel::Impl& kernel, std::span<const Argument> arguments,
                                   const LaunchOptions& options);

}  // namespace stoker::agent
