#pragma once

#include <memory>

#include "services/host/service.h"

namespace stoker::host {

/// Runs a service as a daemon, and returns the exit status for `main`. It sees to the flags,
/// config, log, lock, signals, metrics and readiness. A test's daemon passes a file system that
/// injects faults.
int run_daemon(Daemon daemon, std::unique_ptr<Service> service, int argc, char** argv,
               FileSystem& files = local_file_system(), Launcher& launcher = local_launcher());

}  // namespace stoker::host
