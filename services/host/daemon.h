#pragma once

#include <memory>

#include "services/host/service.h"

namespace stoker::host {

/// The whole of a daemon's `main`: flags, config, log, lock, signals, metrics and readiness around
/// a service. Returns the exit status. A test's daemon passes a file system that injects faults.
int run_daemon(Daemon daemon, std::unique_ptr<Service> service, int argc, char** argv,
               FileSystem& files = local_file_system(), Launcher& launcher = local_launcher());

}  // namespace stoker::host
