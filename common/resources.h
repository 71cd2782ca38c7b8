#pragma once

#include <cstddef>

#include "common/bytes.h"
#include "common/file_system.h"

namespace stoker {

/// The CPUs that this process can keep busy: its affinity, capped by its cgroup's quota. Tests
/// give another `root` for /proc and /sys.
std::size_t usable_cpus(const Path& root = "/");
/// The host's memory, capped by this process's cgroup.
Bytes usable_memory(const Path& root = "/");

}  // namespace stoker
