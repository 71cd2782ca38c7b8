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

/// For `QueuedCommand::timeout_ms`. The default is the agent's.
Result<uint32_t> encode_timeout(const Device::Impl& device,
                                std::optional<std::chrono::milliseconds> timeout);

/// Frees the agent's kernel or model with the last copy of the result.
std::shared_ptr<const uint64_t> own_kernel(std::shared_ptr<AgentSession> session, uint64_t handle);

}  // namespace stoker::agent
