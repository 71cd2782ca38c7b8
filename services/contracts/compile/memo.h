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

/// What `stat` says about a path, following links. A file whose stamp is the same is taken to be
/// unchanged. All fields are zero if there is nothing at the path. Memo files store it byte for
/// byte.
struct FileStamp {
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
  std::uint64_t mode = 0;
  std::uint64_t size = 0;
  /// The mtime and the ctime, in nanoseconds since 1970. A program can set back the first, but not
  /// the second.
  std::int64_t modified = 0;
  std::int64_t changed = 0;

  static FileStamp of(const std::string& path);
  bool is_file() const;
  bool is_directory() const;
  bool same_file(const FileStamp& other) const {
    return inode != 0 && inode == other.inode && device == other.device;
  }
  bool operator==(const FileStamp&) const = default;
};

/// Whether a path belongs to a package manager, and so is not one that people edit.
bool is_installed(std::string_view path);

/// Collects the paths that a memoized answer depends on. Not thread-safe.
class FileDependencies {
 public:
  /// Makes the answer depend on `path`, and returns its stamp. Call it before reading the path, so
  /// that a change during the read is noticed. Watching a directory covers the names in it, but not
  /// the files' contents. A path that does not exist may be watched too.
  const FileStamp& watch(const std::string& path);
  /// Watches a file, and returns the digest of its contents.
  Result<Digest> watch_and_digest(const Path& path);
  /// Keeps the answer from being remembered, because it depends on something that `stat` cannot
  /// see.
  void mark_untrackable() { untrackable_ = true; }

 private:
  friend class Memo;
  std::map<std::string, FileStamp> stamps_;
  bool untrackable_ = false;
};

/// Remembers on disk the answers to slow questions about this host's files, such as a compiler's
/// digest or a source's headers. An answer is reused for as long as `stat` shows that the files it
/// came from are unchanged. Any number of threads and processes may share the directory. Nothing is
/// synced, since losing or damaging it costs only time.
class Memo {
 public:
  using Answer = std::vector<std::string>;

  /// With an empty path, it remembers nothing and always computes.
  explicit Memo(Path directory) : directory_(std::move(directory)) {}

  /// Returns the remembered answer to `question`, or else calls `compute`. That must watch every
  /// path that it depends on, and `question` must hold everything else that it depends on. Errors
  /// are not remembered.
  Result<Answer> get_or_compute(
      const std::vector<std::string>& question,
      const std::function<Result<Answer>(FileDependencies&)>& compute) const;

  /// Returns the digest of a file's contents, reading it only if it has changed.
  Result<Digest> digest_of_file(const Path& path) const;

 private:
  void store(const Path& file, const FileDependencies& dependencies, const Answer& answer) const;
  void prune() const;

  Path directory_;
};

}  // namespace stoker::compile
