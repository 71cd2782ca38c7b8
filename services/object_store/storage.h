#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "common/files/file_system.h"
#include "common/process/subprocess.h"

namespace stoker::s3 {

class ObjectStore;

/// Files and objects as one file system, in which a path may be an s3:// URL. Thread-safe.
///
/// An object is written whole, by `replace`, and cannot be renamed or locked. A prefix is a
/// directory for as long as something lies beneath it.
class Storage final : public FileSystem {
 public:
  explicit Storage(FileSystem& files = local_file_system()) : files_(files) {}

  /// Has requests for anything under `prefix` use a client's `account_variables` instead of this
  /// process's own.
  void use_account(const Path& prefix, const Environment& variables);
  /// Returns this process's own account, in the form that another gives to `use_account`.
  Result<Environment> hand_over_account();

  Result<std::unique_ptr<File>> open(const Path& path, OpenMode mode, Caching caching) override;
  Result<FileInfo> info(const Path& path) override;
  Result<std::vector<std::string>> list(const Path& directory) override;
  Status make_directories(const Path& path) override;
  Status rename(const Path& from, const Path& to) override;
  Status link(const Path& from, const Path& to) override;
  /// For a URL, this removes only the object of that name, and nothing beneath it.
  Status remove(const Path& path) override;
  Status remove_if_empty(const Path& directory) override;
  Status sync_directory(const Path& directory) override;
  Status replace(const Path& path, ByteView contents, Durability durability) override;

  /// Stores an object of `size` bytes, whole or not at all. `fill` supplies them in order, on this
  /// thread, one piece at a time. The pieces share one buffer of 8 MiB, which is larger only for an
  /// object that would otherwise have over 10,000 parts. An error from `fill` is returned as it is.
  Status upload(const Path& url, Bytes size,
                const std::function<Status(std::span<std::byte> piece)>& fill);
  /// Stores an object, unless it exists (`AlreadyExists`).
  Status put_new(const Path& url, ByteView contents);
  /// Stores an object that is those pieces laid end to end.
  Status put_joined(const Path& url, std::span<const ByteView> pieces);
  /// Has the store copy an object.
  Status copy(const Path& from, const Path& to);

 private:
  std::shared_ptr<ObjectStore> store_of(const Path& path);

  FileSystem& files_;
  std::mutex mutex_;
  /// The store to use under each prefix. The empty prefix has this process's own account.
  std::map<Path, std::shared_ptr<ObjectStore>> stores_;
};

/// Returns the storage that a client process uses. It is never destroyed, and a forked child gets
/// one of its own.
Storage& process_storage();

}  // namespace stoker::s3
