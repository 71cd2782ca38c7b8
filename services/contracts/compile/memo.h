#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "common/digest.h"
#include "common/files/file_system.h"
#include "common/result.h"

namespace stoker::compile {

/// What `stat` says of a path, following links. All zero if there is nothing there.
struct FileStamp {
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
  std::uint64_t mode = 0;
  std::uint64_t size = 0;
  std::int64_t modified = 0;  ///< Nanoseconds since 1970.
  std::int64_t changed = 0;   ///< Likewise; unlike `modified`, no program can set it back.

  static FileStamp of(const std::string& path);
  bool is_file() const;
  bool is_directory() const;
  bool same_file(const FileStamp& other) const {
    return inode != 0 && inode == other.inode && device == other.device;
  }
  bool operator==(const FileStamp&) const = default;
};

/// Whether a path is a package manager's, and so not one that people edit.
bool is_installed(std::string_view path);

/// The paths that an answer depends on.
class FileDependencies {
 public:
  /// Call before reading the path. A directory stands for the names in it.
  const FileStamp& watch(const std::string& path);
  /// Watches a file, and returns the digest of its contents.
  Result<Digest> watch_and_digest(const Path& path);
  /// The answer depends on something that `stat` cannot see.
  void mark_untrackable() { untrackable_ = true; }

 private:
  friend class Memo;
  std::map<std::string, FileStamp> stamps_;
  bool untrackable_ = false;
};

/// Remembers answers worked out from this host's files, for as long as `stat` shows those files
/// unchanged. Any number of threads and processes may share a directory, and losing or damaging
/// it costs only time.
class Memo {
 public:
  using Answer = std::vector<std::string>;

  /// With an empty path, remembers nothing.
  explicit Memo(Path directory) : directory_(std::move(directory)) {}

  /// `question` must hold everything but files that `compute` depends on.
  Result<Answer> get_or_compute(
      const std::vector<std::string>& question,
      const std::function<Result<Answer>(FileDependencies&)>& compute) const;

  Result<Digest> digest_of_file(const Path& path) const;

 private:
  void store(const Path& file, const FileDependencies& dependencies, const Answer& answer) const;
  void prune() const;

  Path directory_;
};

}  // namespace stoker::compile
