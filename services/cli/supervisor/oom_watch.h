#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <vector>

#include "common/clock.h"
#include "common/files/file_system.h"

namespace stoker::cli {

/// Notices when the kernel kills a process for lack of memory in any cgroup of the job. The kernel
/// only counts such kills, so one is matched to a death by its time.
class OomWatch {
 public:
  /// Watches the cgroup of this process too.
  void include(pid_t pid);
  /// Reads the counts. Call it each second.
  void look();
  /// Puts the last kill down to a process that is no part of the job.
  void discount_last_kill();
  /// Whether there was a kill shortly before that time, or since.
  bool has_killed_around(Instant death);

 private:
  std::map<Path, std::uint64_t> counts_;
  std::vector<Instant> kills_;
};

}  // namespace stoker::cli
