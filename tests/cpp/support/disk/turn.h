#pragma once

#include <sys/un.h>

#include <string_view>

#include "common/fd.h"
#include "common/files/file_system.h"

/// A daemon's side of a `SimulatedDisk`, which lives in the test's process.
namespace stoker::testing {

/// The file in a daemon's home that holds the root of its simulated disk, if it has one.
inline constexpr std::string_view kDiskFile = "disk";
inline constexpr std::string_view kSyncFile = "sync";
inline constexpr std::string_view kSyncDirectory = "sync-directory";

sockaddr_un disk_address(const Path& root);

/// The stager reaches a job's directory through /proc/self/fd. This gives such a path's real name.
Path real_name(const Path& path);

/// Leave to make one change. No other is made on that disk until this is destroyed.
class Turn {
 public:
  Turn(std::string_view operation, const Path& path);

  /// Whether the change is to fail.
  [[nodiscard]] bool refused() const { return refused_; }
  /// If so, the disk has noted a sync, and the real one can be spared.
  [[nodiscard]] bool simulated() const { return static_cast<bool>(connection_); }

 private:
  Fd connection_;
  bool refused_ = false;
};

/// The real one, taking a turn for each change.
FileSystem& turn_taking_file_system();

}  // namespace stoker::testing
