#pragma once

#include <span>

#include "common/files/file_system.h"

namespace stoker::agent {

/// Confines a CPU executor for the rest of its life. It can still compute, start threads, load
/// libraries, and allocate up to `memory` more than it has now. It can no longer write files, open
/// sockets, start programs or reach another process.
///
/// Where Linux has Landlock, it can also read only the system's libraries and the files at or under
/// `readable`, and it cannot list the folders in `readable`. Call this while the process has one
/// thread, since Landlock and capabilities apply only to the caller and its later threads.
Status confine(Bytes memory, std::span<const Path> readable);

/// Confines an executor that holds a device's driver. Nobody can list the files and system calls
/// that a driver needs, so this only applies the same memory limit, and forbids starting programs,
/// opening IP sockets and reaching another process. The process may already have threads.
Status confine_driver(Bytes memory);

}  // namespace stoker::agent
