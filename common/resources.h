#pragma once

#include <sys/types.h>

#include <cstddef>

#include "common/bytes.h"
#include "common/files/file_system.h"

namespace stoker {

/// The CPUs that this process can keep busy: its affinity, capped by its cgroup's quota. Tests
/// give another `root` for /proc and /sys.
std::size_t usable_cpus(const Path& root = "/");
/// The host's memory, capped by this process's cgroup.
Bytes usable_memory(const Path& root = "/");
/// How much more this process could allocate before it or its cgroup ran out. Cached files count
/// as free, since the kernel drops them first.
Bytes free_memory(const Path& root = "/");

/// What /proc/self/status tells of this process.
struct ProcessUsage {
  /// Reading it here is safe beside other threads, which calling umask(2) twice is not.
  mode_t umask = 077;
  /// How far its resident memory is now below its peak.
  Bytes below_peak;
};
ProcessUsage process_usage();

}  // namespace stoker
