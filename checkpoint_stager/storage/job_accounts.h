#pragma once

#include <mutex>

#include "services/object_store/storage.h"

namespace stoker::checkpoint {

/// A prefix in an object store, reached with a job's credentials. When the job offers others, they
/// are used once the first stop working, so that a fresh token is taken up and a reader's weaker
/// keys do no harm. Thread-safe.
class JobAccounts final : public FileSystem {
 public:
  JobAccounts(Path prefix, const Environment& variables);

  /// False if these are known already.
  bool offer(const Environment& variables);
  /// The credentials that were offered last.
  [[nodiscard]] Environment newest() const;
  /// Uses the credentials that last worked, since `fill` cannot be asked twice.
  Status upload(const Path& url, Bytes size,
                const std::function<Status(std::span<std::byte>)>& fill);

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
