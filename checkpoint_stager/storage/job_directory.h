#pragma once

#include <mutex>

#include "services/contracts/checkpoint/directory_view.h"

namespace stoker::checkpoint {

/// A job's directory as a file system. Callers and error messages use the job's own paths, while
/// every operation goes through the job's descriptor, so it lands in the directory that the job
/// sees whatever that path means in this process. New files and folders get the job's modes; this
/// process must run with a umask of 077, so that none is ever wider first. Thread-safe.
class JobDirectory final : public FileSystem {
 public:
  /// `files` must outlive it.
  JobDirectory(FileSystem& files, DirectoryView view);

  [[nodiscard]] DirectoryView view() const;
  void set_modes(const FileModes& modes);

  Result<std::unique_ptr<File>> open(const Path& path, OpenMode mode, Caching caching) override;
  Result<FileInfo> info(const Path& path) override;
  Result<std::vector<std::string>> list(const Path& directory) override;
  /// Makes only the last folder of the path, so that a directory that was deleted is not made
  /// again.
  Status make_directories(const Path& path) override;
  Status rename(const Path& from, const Path& to) override;
  Status link(const Path& from, const Path& to) override;
  Status remove(const Path& path) override;
  Status remove_if_empty(const Path& directory) override;
  Status sync_directory(const Path& directory) override;

  /// Creates a file that is going to replace `original`, with that one's permissions if it exists.
  Result<std::unique_ptr<File>> create_replacement(const Path& path, const Path& original,
                                                   Caching caching);
  /// Gives a file or a folder the group, the mode and the access list of `original`.
  Status copy_permissions(const Path& original, const Path& path) const;
  /// All that decides who may use a file. `mode` includes its type.
  struct Access {
    uid_t owner = 0;
    gid_t group = 0;
    mode_t mode = 0;
    std::string list;

    friend bool operator==(const Access&, const Access&) = default;
  };
  /// A symbolic link is not followed.
  [[nodiscard]] Result<Access> access_of(const Path& path) const;
  /// Makes a file's name durable, even in a folder that may be written and not read.
  Status sync_name(const Path& path);
  /// Whether the name is a symbolic link, even one that leads nowhere.
  [[nodiscard]] bool is_link(const Path& path) const;
  /// Whether another file system, or another folder of this one, is mounted there.
  [[nodiscard]] bool is_mount_point(const Path& path) const;
  /// Removes a name unless it is a folder, which another stager may just have put there.
  Status remove_link(const Path& path);
  /// Syncs every folder above this directory, so that the path to it survives a power cut.
  Status sync_ancestors();
  [[nodiscard]] bool is_deleted() const;

 private:
  class FileWithJobPaths;

  /// Translates one of the job's paths into the one by which this process reaches that file.
  [[nodiscard]] Path local_path(const Path& path) const;
  /// Rewrites an error's message so that it names the job's paths, and not this process's.
  template <class T>
  Result<T> with_job_paths(Result<T> result) const;
  Result<std::unique_ptr<File>> open_privately(const Path& path, OpenMode mode, Caching caching);
  void give_job_modes(const Path& path, mode_t widest) const;

  FileSystem& files_;
  const Path path_;
  const Path root_;  ///< How this process reaches `path_`.
  mutable std::mutex mutex_;
  DirectoryView view_;
};

}  // namespace stoker::checkpoint
