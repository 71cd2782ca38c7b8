#pragma once

#include <mutex>

#include "services/object_store/storage.h"

namespace stoker::checkpoint {

/// A prefix in an object store as a file system, reached with a job's credentials. It holds up to
/// two sets of them: the one that last worked, and one that was offered since. It switches only
/// when the first stops working, so a fresh token is taken up, and a reader's weaker credentials do
/// no harm. Thread-safe.
class JobAccounts final : public FileSystem {
 public:
  JobAccounts(Path prefix, const Environment& variables);

  /// Offers credentials to fall back on. Returns false if they are empty, or are known already.
  bool offer(const Environment& variables);
  /// The credentials that were offered last.
  [[nodiscard]] Environment newest() const;
  /// Uploads an object whose bytes `fill` supplies in order. It tries only the credentials that
  /// last worked, since `fill` cannot supply the bytes twice.
  Status upload(const Path& url, Bytes size,
                const std::function<Status(std::span<std::byte>)>& fill);
  /// These are as in `s3::Storage`.
  Status put_new(const Path& url, ByteView contents);
  Status put_joined(const Path& url, std::span<const ByteView> pieces);
  Status copy(const Path& from, const Path& to);

  Result<std::unique_ptr<File>> open(const Path& path, OpenMode mode, Caching caching) override;
  Result<FileInfo> info(const Path& path) override;
  Result<std::vector<std::string>> list(const Path& directory) override;
  Status make_directories(const Path& path) override;
  Status rename(const Path& from, const Path& to) override;
  Status link(const Path& from, const Path& to) override;
  Status remove(const Path& path) override;
  Status remove_if_empty(const Path& directory) override;
  Status sync_directory(const Path& directory) override;
  Status replace(const Path& path, ByteView contents, Durability durability) override;

 private:
  struct Account {
    Environment variables;
    s3::Storage storage;
  };

  [[nodiscard]] std::shared_ptr<Account> open_account(const Environment& variables) const;
  template <class Method, class... Arguments>
  auto call(Method method, const Arguments&... arguments);

  const Path prefix_;
  mutable std::mutex mutex_;
  std::shared_ptr<Account> working_;
  std::shared_ptr<Account> other_;  ///< Null until a second account has been offered.
  Environment newest_;
};

}  // namespace stoker::checkpoint
