#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/files/file_system.h"
#include "services/client/cache/transfer.h"
#include "stoker/stack.h"

namespace stoker::cache {

/// The operations behind `stoker cache`. Unlike `Client`, it waits a long time for the daemon and
/// ignores the circuit breaker, since a person has asked for the work. Not thread-safe.
class Admin {
 public:
  /// Selects the entries whose keys start with `prefix`, in the namespace `space`, or in every
  /// namespace if that is empty.
  struct Selection {
    std::string space = {};
    std::string prefix = {};
  };

  struct SweepResult {
    /// How many entries the action was applied to.
    std::uint64_t entries = 0;
    /// The namespace and key of each entry that failed verification and was removed.
    std::vector<std::pair<std::string, std::string>> damaged;
  };

  /// The result of an export or an import: how many entries it copied, and the size of their
  /// values.
  struct TransferResult {
    std::uint64_t entries = 0;
    Bytes size;
    /// An export skips entries that were removed or found corrupt after they were listed. An import
    /// skips keys for which the cache already has a different value.
    std::uint64_t skipped = 0;
    /// How many entries the cache evicted during an import.
    std::uint64_t evicted = 0;
  };

  using Action = schema::CacheSweep::Action;
  using Entries = capnp::List<schema::CacheList::Entry>::Reader;
  /// Called during long operations with what is being done, and to how many entries so far.
  using Progress = std::function<void(std::string_view doing, std::uint64_t entries)>;

  static Result<Admin> open(
      const Stack& stack, Progress progress = [](std::string_view, std::uint64_t) {});

  Result<rpc::Reply<schema::CacheStats>> stats();
  /// Explains up to `limit` of the latest misses.
  Result<rpc::Reply<schema::CacheExplain>> explain(const Selection& selection, std::uint32_t limit);
  /// Passes the entries to `visit` a page at a time, in order of namespace and key.
  Status list(const Selection& selection, bool with_fields,
              const std::function<Status(Entries)>& visit);
  /// Verifies, pins, unpins or clears the selected entries. On return, pins and clears are durable,
  /// and the disk space of cleared entries is free.
  Result<SweepResult> sweep(const Selection& selection, Action action);

  /// Writes the selected entries to a bundle. `path` is replaced only once the bundle is complete.
  Result<TransferResult> export_to(FileSystem& files, const Path& path, const Selection& selection);
  /// Stores a bundle's entries durably. It checks the whole file first, so a damaged one changes
  /// nothing. If `space` is not empty, every entry goes into that namespace.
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
