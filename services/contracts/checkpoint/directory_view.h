#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>

#include "common/fd.h"
#include "common/files/file_system.h"
#include "common/process/subprocess.h"

namespace stoker::checkpoint {

/// The permissions that the job's own new files would get in a directory. The stager gives the same
/// to the files that it writes for the job.
struct FileModes {
  /// Absent if the directory has a default access list, which then decides.
  std::optional<mode_t> umask = 077;
  /// Absent if the directory gives new files its own group.
  std::optional<gid_t> group = {};
};

/// A directory, or a prefix in an object store, as one job sees it. The stager may run in another
/// container or under other variables, where the same path means something else.
struct DirectoryView {
  Path path;  ///< The job's name for it, which messages use.
  /// Tells directories apart on this host, whatever path reaches them. It is made of the device and
  /// inode numbers, or of an object store's endpoint and the URL. Unlike the directory's id, it is
  /// not stored, and it means nothing on another host.
  std::string identity = {};
  /// The open directory. It is null for an object store, and on a peer, which has only the path.
  std::shared_ptr<const Fd> descriptor = {};
  FileModes modes = {};
  /// For an object store, the job's endpoint and credentials, from `s3::account_variables`.
  Environment account = {};
};

/// Opens a canonical path as this process sees it now. Fails with `NotFound` if there is no such
/// directory.
Result<DirectoryView> view_directory(const Path& path);

/// Like `view_directory`, but first makes the directory if it is missing.
Result<DirectoryView> make_and_view_directory(const Path& path);

}  // namespace stoker::checkpoint
