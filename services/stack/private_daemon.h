#pragma once

#include <string_view>

#include "common/clock.h"
#include "services/stack/home.h"

namespace stoker {

/// A daemon run with `--private` detaches, and writes to this descriptor either `kReadyReport` or
/// why it could not start.
inline constexpr int kReportDescriptor = 3;
inline constexpr std::string_view kReadyReport = "ready";

/// Whether a daemon takes clients at the endpoint now.
bool is_listening(const rpc::Endpoint& endpoint);

/// Returns the daemon's pid, as `Endpoint::holder` does, after having it restore any of its files
/// that were deleted.
std::optional<pid_t> find_daemon(const rpc::Endpoint& endpoint);

/// If the running daemon's own program has been deleted, moved or replaced, asks it to make way,
/// and waits until it has. It succeeds if the daemon stays, too. Whose program it is does not
/// matter, so installations that share a home leave each other's daemons alone. `programs` is as in
/// `Stack`.
Status retire_outdated_daemon(const Home& home, Daemon daemon, const Path& programs,
                              Deadline deadline);

/// The CPUs and the memory nodes that a new daemon uses.
enum class Placement : uint8_t {
  /// All that its cgroup allows. It serves every job of its user, and outlives the one that happens
  /// to start it, so that one's pinning is not meant for it.
  kAnywhere,
  kAsCaller,  ///< The caller's CPU affinity and memory policy.
};

/// Returns once the daemon takes clients, starting it if there is none or it is outdated. Any
/// number of processes may call this at once. `programs` is as in `Stack`.
Status start_private_daemon(const Home& home, Daemon daemon, const Path& programs,
                            Placement placement, Deadline deadline);

/// Has the daemon flush and stop, and waits until it has. Succeeds if it was not running.
Status stop_daemon(const Home& home, Daemon daemon, Deadline deadline);

}  // namespace stoker
