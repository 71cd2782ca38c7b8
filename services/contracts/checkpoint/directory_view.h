#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>

#include "common/fd.h"
#include "common/files/file_system.h"
#include "common/process/subprocess.h"

namespace stoker::checkpoint {

/// The modes that the job's own new files would get in a directory.
struct FileModes {
  /// Absent if the directory has a default access list, which then decides.
  std::optional<mode_t> umask = 077;
  /// Absent if the directory gives new files its own group.
  std::optional<gid_t> group = {};
};

/// A directory, or a prefix in an object store, as one job sees it. The stager may run in another
/// container or under other variables, where the same path means something else.
struct DirectoryView {
  Path path;  ///< This is what messages call it.
  /// The same for every way of reaching this directory from this host, and for no other directory.
  std::string identity = {};
  /// Null for an object store, and where a path must do, as on a peer.
  std::shared_ptr<const Fd> descriptor = {};
  FileModes modes = {};
  /// The job's `s3::account_variables`, for an object store.
  Environment account = {};
};

/// How this process sees a canonical path now. `NotFound` if there is no such directory.
Result<DirectoryView> view_directory(const Path& path);

/// The same, but it first makes a directory that is missing.
Result<DirectoryView> make_and_view_directory(const Path& path);

}  // namespace stoker::checkpoint
