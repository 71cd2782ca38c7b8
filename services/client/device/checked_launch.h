#pragma once

#include <span>

#include "services/client/device/handles.h"

namespace stoker::agent {

/// A launch that has passed every check and is ready to be queued.
struct CheckedLaunch {
  QueuedCommand command;
  /// The kernel and the buffers that the command names.
  KeepAlive keep_alive;
};

/// Checks a launch on the client's side, and encodes it. It checks the number of arguments, each
/// one's type, range and device, and the grid. A mismatch is `InvalidArgument`. `options.stream` is
/// ignored, since the caller chooses the ring.
Result<CheckedLaunch> check_launch(const Kernel::Impl& kernel, std::span<const Argument> arguments,
                                   const LaunchOptions& options);

/// Converts a timeout for `QueuedCommand::timeout_ms`. An absent one becomes the agent's
/// `launch_timeout`, and one too long to represent becomes no limit.
Result<uint32_t> encode_timeout(const Device::Impl& device,
                                std::optional<std::chrono::milliseconds> timeout);

/// Takes ownership of the handle of a kernel or a model. When the last copy of the result is
/// destroyed, it calls the agent to free that.
std::shared_ptr<const uint64_t> own_kernel(std::shared_ptr<AgentSession> session, uint64_t handle);

}  // namespace stoker::agent
