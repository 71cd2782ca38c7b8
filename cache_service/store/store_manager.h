#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <thread>

#include "cache_service/store/store.h"

namespace stoker::cache {

/// Keeps a store in service. On its own thread it evicts and frees disk; after a failed write it
/// opens the store anew, serving reads meanwhile; and it replaces a damaged store with one that
/// holds what could be salvaged. Thread-safe.
class StoreManager {
 public:
  struct Options {
    /// Holds the store's own directory, and any damaged ones.
    Path directory;
    Bytes size_cap;
    FileSystem& files;
    const Clock& clock;
    RemovalObserver on_removal = [](std::string_view, Removal) {};
    std::function<void()> on_rebuild = [] {};
    rocksdb::Env* environment = nullptr;
  };

  /// The store, which is not replaced while this lives. A thread holds one at a time.
  class Access {
   public:
    Store* operator->() const { return store_; }
    Store& operator*() const { return *store_; }

   private:
    friend class StoreManager;
    std::shared_lock<std::shared_mutex> lock_;
    Store* store_ = nullptr;
  };

  /// Succeeds on a full volume too, and gets to work when there is space.
  static Result<std::unique_ptr<StoreManager>> open(Options options);
  ~StoreManager();

  Result<Access> read();
  /// For changing entries that exist.
  Result<Access> write();
  /// Fails if the value would leave the volume nearly full, or if freeing disk cannot keep up.
  Result<Store::PutResult> put(const PutItem& put);
  /// Deletes the store's files, which works on a full volume, and starts an empty one.
  Status wipe();

  /// Cuts short any freeing of disk, before shutting down.
  void interrupt();

  void set_size_cap(Bytes cap);
  Bytes size_cap() const { return size_cap_; }
  /// Why values cannot be stored now, if so. Never blocks.
  Status health() const;
  /// Whether entries of a damaged store are still to be brought back.
  bool rebuilding() const { return rebuilding_; }
  Bytes disk_usage() const;

 private:
  explicit StoreManager(Options options);

  Database::Options database_options(const Path& directory) const;
  Status check_space(Bytes incoming) const;
  Result<Access> wait_for_room(Bytes incoming);
  Status recover();
  std::unique_lock<std::shared_mutex> close();
  Status open_store();
  Status set_aside(const Error& why);
  std::vector<Path> damaged_stores() const;

  void run(const std::stop_token& stop);
  Status maintain(const std::stop_token& stop);
  void finish_rebuild(const std::stop_token& stop);
  void set_health(const Status& health);
  void wake();

  const Options options_;
  const Path store_directory_;
  std::atomic<Bytes> size_cap_;
  std::atomic<bool> rebuilding_ = false;

  /// Held to replace the store. Comes before the next two.
  std::mutex recovery_mutex_;
  /// Stops new readers while a replacement waits for the present ones.
  std::mutex entry_mutex_;
  std::shared_mutex store_mutex_;
  std::unique_ptr<Store> store_;

  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  bool woken_ = false;
  std::uint64_t maintenance_rounds_ = 0;
  Status health_;

  std::jthread thread_;
};

}  // namespace stoker::cache
