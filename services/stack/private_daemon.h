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

/// Returns once the daemon takes clients, starting it if no process holds its lock. Any number of
/// processes may call this at once. `programs` is as in `Stack`.
Status start_private_daemon(const Home& home, Daemon daemon, const Path& programs,
                            Deadline deadline);

/// Has the daemon flush and stop, and waits until it has. Succeeds if it was not running.
Status stop_daemon(const Home& home, Daemon daemon, Deadline deadline);

}  // namespace stoker
