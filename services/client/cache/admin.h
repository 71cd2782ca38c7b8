#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/files/file_system.h"
#include "services/client/cache/transfer.h"
#include "stoker/stack.h"

namespace stoker::cache {

/// What `stoker cache` does. It waits long for the daemon and ignores the breaker. Not
/// thread-safe.
class Admin {
 public:
  /// The entries whose keys start with `prefix`, in one namespace or, if that is empty, in all.
  struct Selection {
    std::string space = {};
    std::string prefix = {};
  };

  struct SweepResult {
    std::uint64_t entries = 0;
    /// The namespace and key of each entry that failed verification and was removed.
    std::vector<std::pair<std::string, std::string>> damaged;
  };

  struct TransferResult {
    std::uint64_t entries = 0;
    Bytes size;
    /// On export, entries that went or failed their digest meanwhile. On import, keys that keep
    /// the different value they had.
    std::uint64_t skipped = 0;
    /// On import, how many entries were evicted meanwhile.
    std::uint64_t evicted = 0;
  };

  using Action = schema::CacheSweep::Action;
  using Entries = capnp::List<schema::CacheList::Entry>::Reader;
  /// Told what is being done, and to how many entries so far.
  using Progress = std::function<void(std::string_view doing, std::uint64_t entries)>;

  static Result<Admin> open(
      const Stack& stack, Progress progress = [](std::string_view, std::uint64_t) {});

  Result<rpc::Reply<schema::CacheStats>> stats();
  Result<rpc::Reply<schema::CacheExplain>> explain(const Selection& selection, std::uint32_t limit);
  /// In order of namespace and key, a page at a time.
  Status list(const Selection& selection, bool with_fields,
              const std::function<Status(Entries)>& visit);
  /// Changes are durable on return, and the space of cleared entries is free.
  Result<SweepResult> sweep(const Selection& selection, Action action);

  /// `path` is replaced only by a whole bundle.
  Result<TransferResult> export_to(FileSystem& files, const Path& path, const Selection& selection);
  /// Checks the whole file before it stores anything. Durable on return. A non-empty `space` takes
  /// the place of every entry's namespace.
  Result<TransferResult> import_from(FileSystem& files, const Path& path, std::string_view space);

 private:
  Admin(std::unique_ptr<Connection> connection, Progress progress)
      : connection_(std::move(connection)), progress_(std::move(progress)) {}

  Result<TransferResult> write_bundle(File& file, const Selection& selection);
  Status sync(bool reclaim);

  std::unique_ptr<Connection> connection_;
  Progress progress_;
};

}  // namespace stoker::cache
