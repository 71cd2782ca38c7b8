#pragma once

namespace stoker::agent {

/// Runs the process behind the supervisor's `ForkServer`: forks an executor for each request on the
/// control socket, and exits when that closes. It returns only in a new executor, which by then is
/// a child of the supervisor and has its own control socket and output. Call it while the process
/// has one thread.
void run_fork_server();

}  // namespace stoker::agent
