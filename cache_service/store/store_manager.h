#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <thread>

#include "cache_service/store/store.h"

namespace stoker::cache {

/// Owns the `Store`, and keeps it working through full disks and damage. Thread-safe.
///
/// - A background thread evicts entries and gives disk space back.
/// - After a write fails, it reopens the store once there is space. Reads go on meanwhile.
/// - If the store is damaged, it rebuilds it: it moves the store aside, starts an empty one at
///   once, and copies the intact entries over in the background.
class StoreManager {
 public:
  struct Options {
    /// The parent of the store's own directory, and of any damaged stores that await copying.
    Path directory;
    Bytes size_cap;
    /// These two must outlive the manager.
    FileSystem& files;
    const Clock& clock;
    RemovalObserver on_removal = [](std::string_view, Removal) {};
    /// Called each time that a damaged store is moved aside.
    std::function<void()> on_rebuild = [] {};
    rocksdb::Env* environment = nullptr;
  };

  /// A reference to the store, which cannot be replaced while this object lives. A thread must hold
  /// only one at a time, and call none of the manager's functions that use the store meanwhile. It
  /// would deadlock with a replacement that waits for the first one.
  class Access {
   public:
    Store* operator->() const { return store_; }
    Store& operator*() const { return *store_; }

   private:
    friend class StoreManager;
    std::shared_lock<std::shared_mutex> lock_;
    Store* store_ = nullptr;
  };

  /// Opens or creates the store. This succeeds on a full volume too: `health` then reports the
  /// problem until there is space.
  static Result<std::unique_ptr<StoreManager>> open(Options options);
  ~StoreManager();

  /// Gives access for reading, which may work when writing does not. Fails if no store is open.
  Result<Access> read();
  /// Gives access for changing or removing entries, first reopening the store if it has failed. Use
  /// `put` for new values, since it also checks for space.
  Result<Access> write();
  /// Stores a value. `StorageError` if that would leave the volume nearly full. `Overloaded` if the
  /// value does not fit the cap, or if compaction has not kept up with writes after a short wait.
  Result<Store::PutResult> put(const PutItem& put);
  /// Deletes the store's files and starts an empty store. This works on a full volume.
  Status wipe();

  /// Cancels compaction, so that a shutdown does not wait for it.
  void interrupt();

  /// The background thread evicts whatever is over the new cap.
  void set_size_cap(Bytes cap);
  Bytes size_cap() const { return size_cap_; }
  /// An error that says why values cannot be stored now, or OK. It never waits for the disk.
  Status health() const;
  /// Whether entries of a damaged store have yet to be copied to the new one.
  bool rebuilding() const { return rebuilding_; }
  /// Adds up the sizes of the store's files.
  Bytes disk_usage() const;

 private:
  explicit StoreManager(Options options);

  Database::Options database_options(const Path& directory) const;
  Status check_space(Bytes incoming) const;
  /// Gives write access once a value of this size can be written.
  Result<Access> wait_for_room(Bytes incoming);
  /// Reopens the store if it is not healthy.
  Status recover();
  /// Closes the store once every `Access` has ended. The lock keeps new ones out.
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

  /// Held while the store is being replaced. The next two are locked after it, in this order.
  std::mutex recovery_mutex_;
  /// A replacement holds this while it waits for `store_mutex_`, so that new readers cannot starve
  /// it.
  std::mutex entry_mutex_;
  /// Each `Access` shares this, and a replacement holds it alone.
  std::shared_mutex store_mutex_;
  std::unique_ptr<Store> store_;

  /// Guards the members below.
  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  bool woken_ = false;
  std::uint64_t maintenance_rounds_ = 0;
  Status health_;

  std::jthread thread_;
};

}  // namespace stoker::cache
