#pragma once

#include <span>

#include "common/files/file_system.h"

namespace stoker::agent {

/// Leaves this process able to compute, allocate up to `memory` more, start threads and load
/// libraries. It can no longer write files, open sockets, start programs or reach another process.
/// Where Linux has Landlock it can read only the system's libraries, and the files at or under
/// `readable` whose names it knows. Call it with one thread.
Status confine(Bytes memory, std::span<const Path> readable);

/// For a process that holds a device's driver, whose system calls and files nobody can list. It has
/// the same memory limit, and cannot start programs, reach the network or touch another process.
/// It may already have threads.
Status confine_driver(Bytes memory);

}  // namespace stoker::agent
