#pragma once

#include <sys/types.h>

#include <cstddef>
#include <vector>

#include "common/bytes.h"
#include "common/files/file_system.h"

namespace stoker {

/// Returns how many CPUs this process can keep busy: its affinity, capped by its cgroup's quota.
/// Here and below, tests pass a `root` that holds their own proc/ and sys/ folders.
std::size_t usable_cpus(const Path& root = "/");
/// Returns the host's memory, capped by the limit of this process's cgroup.
Bytes usable_memory(const Path& root = "/");
/// How much more this process could allocate before it or its cgroup ran out. Cached files count
/// as free, since the kernel drops them first.
Bytes free_memory(const Path& root = "/");
/// Returns the folders of the cgroups that may limit a process's memory, outermost first.
std::vector<Path> memory_cgroups(pid_t pid);

/// What /proc/self/status tells of this process.
struct ProcessUsage {
  /// The umask. Reading it from /proc is safe beside other threads, unlike setting it and setting
  /// it back with umask(2).
  mode_t umask = 077;
  /// How far its resident memory is now below its peak.
  Bytes below_peak;
};
ProcessUsage process_usage();

}  // namespace stoker
