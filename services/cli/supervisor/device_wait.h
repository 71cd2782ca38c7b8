#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "services/cli/supervisor/member.h"

namespace stoker::cli {

/// Tells a thread that works from one that spins while it waits for a device or a peer, as those of
/// CUDA, NCCL and MPI do. Both use a whole core, so this looks at where in the code the thread is.
class DeviceWait {
 public:
  /// Reads which libraries the process has loaded. `member` must outlive this.
  explicit DeviceWait(const Member& member);

  /// Whether the process has loaded a driver that spins.
  bool is_possible() const { return has_driver_; }
  /// Interrupts the thread a few times, and says whether it was mostly in such a library.
  bool is_spinning(pid_t thread) const;

 private:
  const Member& member_;
  bool has_driver_ = false;
  std::vector<std::pair<std::uintptr_t, std::uintptr_t>> spinning_code_;
};

}  // namespace stoker::cli
