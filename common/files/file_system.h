#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/bytes.h"
#include "common/result.h"

namespace stoker {

using Path = std::filesystem::path;

/// An open file. Thread-safe. Nothing written is durable before `sync`, and a new file's name is
/// not durable before `FileSystem::sync_directory`. Errors name the path.
class File {
 public:
  virtual ~File() = default;
  /// Returns the bytes read, which are fewer than asked only at the end of the file.
  virtual Result<std::size_t> read_at(std::uint64_t offset, std::span<std::byte> into) = 0;
  virtual Status write_at(std::uint64_t offset, ByteView bytes) = 0;
  /// Allocates disk space ahead of writing, where the file system can. The size does not change.
  virtual Status reserve(Bytes size) = 0;
  virtual Status truncate(Bytes size) = 0;
  virtual Status sync() = 0;
  virtual Result<Bytes> size() = 0;
  /// Whether reads and writes bypass the page cache. If so, their offsets, lengths and addresses
  /// must be multiples of `kDirectAlignment`.
  virtual bool direct() const = 0;
};

inline constexpr std::size_t kDirectAlignment = 4096;

enum class OpenMode : std::uint8_t {
  kRead,
  kCreate,     ///< For reading and writing; empties a file that exists.
  kCreateNew,  ///< `AlreadyExists` if the file exists.
};

enum class Caching : std::uint8_t {
  kBuffered,
  kDirect,  ///< Where the file system allows; see `File::direct`.
};

/// Whether a write must survive a power cut by the time that the call returns.
enum class Durability : std::uint8_t { kSynced, kUnsynced };

/// What is at a path. For a symbolic link, every field but `is_link` describes the link's target.
struct FileInfo {
  bool is_directory = false;
  Bytes size;
  bool is_link = false;
  /// In nanoseconds since 1970, or 0 if that is not known.
  std::uint64_t modified_at = 0;
};

/// Every read and write of what users store goes through this, so that tests can fail any of
/// them. Thread-safe. A missing path is `NotFound`.
class FileSystem {
 public:
  virtual ~FileSystem() = default;
  virtual Result<std::unique_ptr<File>> open(const Path& path, OpenMode mode, Caching caching) = 0;
  virtual Result<FileInfo> info(const Path& path) = 0;
  /// Returns the names in a directory, sorted.
  virtual Result<std::vector<std::string>> list(const Path& directory) = 0;
  /// Makes the missing parents too, and succeeds if the directory exists.
  virtual Status make_directories(const Path& path) = 0;
  /// Renames atomically, replacing any file at `to`.
  virtual Status rename(const Path& from, const Path& to) = 0;
  /// Gives a file a second name. Atomic, on NFS too; `AlreadyExists` if `to` is taken.
  virtual Status link(const Path& from, const Path& to) = 0;
  /// Removes a file or a whole tree, and succeeds if there is none.
  virtual Status remove(const Path& path) = 0;
  /// Removes an empty directory. It is no error if the directory is missing or holds something. A
  /// symbolic link is never followed.
  virtual Status remove_if_empty(const Path& directory) = 0;
  /// Makes the directory's entries durable: the files made, renamed or removed in it.
  virtual Status sync_directory(const Path& directory) = 0;

  /// Gives a file new contents, so that readers see the old or the new. Unless overridden, it
  /// writes beside `path` and renames into place.
  virtual Status replace(const Path& path, ByteView contents, Durability durability);
};

/// Returns the operating system's file system. It holds no state, and lives until the process ends.
FileSystem& local_file_system();

/// Reads a whole file. If it is larger than `limit`, nothing is read and the error is
/// `InvalidArgument`.
Result<std::string> read_file(FileSystem& files, const Path& path, Bytes limit);

}  // namespace stoker

template <>
struct fmt::formatter<std::filesystem::path> : fmt::formatter<fmt::string_view> {
  fmt::appender format(const std::filesystem::path& path, fmt::format_context& context) const;
};
