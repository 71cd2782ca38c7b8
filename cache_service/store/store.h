#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "cache_service/store/recent_uses.h"
#include "cache_service/store/transaction.h"

namespace stoker::cache {

/// Why an entry was removed: to make room, by an operator's command, or because its value was
/// wrong.
enum class Removal : std::uint8_t { kEvicted, kCleared, kCorrupt };

/// Called for each entry that is removed, on the thread that removed it. The store's write lock is
/// held, so it must not call back into the store.
using RemovalObserver = std::function<void(std::string_view address, Removal why)>;

/// Cache keys and their values, in one open database. Equal values are stored once, every read is
/// checked, and the least recently used entries are evicted to make room. An entry is identified by
/// its address (see `address_of`). `StoreManager` owns the store, and replaces it if it fails.
///
/// Thread-safe. A read does not wait for writes unless its value fails the check. A change survives
/// a crash of the process as soon as it returns, and a power cut only after `database().sync()`.
class Store {
 public:
  enum class PutResult : std::uint8_t {
    kStored,
    /// The key had this very value already.
    kSame,
    /// The key had a different value, which stays.
    kLost,
  };

  /// The result of `get`. `entry` is filled in if the state is `kRead` or `kTooLarge`.
  struct Found {
    enum class State : std::uint8_t { kMissing, kCorrupt, kTooLarge, kRead };
    State state = State::kMissing;
    Entry entry = {};
  };

  /// How `get` checks a value. `kQuick` checks a large one by its CRC-64, because computing its
  /// digest would take longer than reading it. `kDigest` always checks the digest.
  enum class Check : std::uint8_t { kQuick, kDigest };

  /// Receives each entry of a scan, and returns whether the scan should go on.
  using EntryVisitor = std::function<bool(std::string_view address, const Entry& entry)>;

  /// `Corrupt` if the database is damaged. `clock` must outlive the store.
  static Result<std::unique_ptr<Store>> open(const Database::Options& options, Database::Mode mode,
                                             const Clock& clock, RemovalObserver observer);
  ~Store();

  /// Passes the value to `reader`, if it is intact and no larger than `room`. A corrupt entry is
  /// removed. This does not count as a use of the entry; call `note_use` for that.
  Result<Found> get(std::string_view address, Bytes room, const Database::Reader& reader,
                    Check check = Check::kQuick);
  /// Returns the entry's record, without reading or checking its value.
  Result<std::optional<Entry>> find(std::string_view address);
  /// Returns the key's fields, as `encode_fields` gave them. Empty if there are none.
  Result<std::string> fields(std::string_view address);
  /// Visits entries in order of address, starting at the first that is not less than `from`.
  Status scan(std::string_view from, const EntryVisitor& visitor);
  /// Marks the entry as just used, which makes it the last to be evicted.
  void note_use(std::string_view address) { uses_.note(address); }

  /// Stores a value, evicting other entries if need be. `Overloaded` if it cannot fit, because it
  /// is too large or pinned entries fill the cap; nothing is evicted then.
  Result<PutResult> put(const PutItem& put);
  /// Does nothing if there is no such entry.
  Status set_pinned(std::string_view address, bool pinned);
  /// Returns whether an entry was removed.
  Result<bool> remove(std::string_view address, bool even_if_pinned);

  /// Does one bounded step of background work: writes out recent uses, and evicts if the store is
  /// over its cap, as it is after the cap is lowered. Returns whether there is more to evict.
  Result<bool> maintain();
  /// Whether removed entries take enough disk space that `reclaim` is worth running.
  bool wants_reclaim() const;
  /// Gives the disk space of removed entries back to the file system. It is slow, but reads and
  /// writes go on meanwhile.
  Status reclaim();

  void set_size_cap(Bytes cap) { size_cap_ = cap; }
  Totals totals() const;
  Database& database() { return *database_; }

 private:
  Store(std::unique_ptr<Database> database, const Totals& totals, Bytes size_cap,
        const Clock& clock, RemovalObserver observer);

  /// The part of the cap that live records may fill. The rest is for the write-ahead log, and for
  /// erased records that await compaction.
  Bytes budget() const { return {size_cap_.load().count / 5 * 4}; }
  Result<bool> read_intact(const Entry& entry, const Database::Reader& reader, Check check);

  // The caller of any function below must hold `writing_`.
  Status insert(std::string_view address, Entry entry, const std::optional<Entry>& replaced,
                std::string_view blob, std::string_view fields);
  Status discard_corrupt(std::string_view address, const Entry& entry);
  Status write_uses(std::size_t most);
  /// The entries that an eviction chose, and the latest use of any of them.
  struct Victims {
    std::vector<std::string> addresses;
    Stamp newest = 0;
  };
  /// Drops the least recently used entries in `transaction`, until the store would fit `target` or
  /// `most` have been dropped. The entry at the address `spared` is never dropped.
  Result<Victims> evict(Transaction& transaction, Bytes target, std::string_view spared,
                        std::size_t most);
  Status commit(Transaction& transaction, const Victims& victims);
  Status commit(Transaction& transaction);

  const std::unique_ptr<Database> database_;
  const RemovalObserver observer_;
  std::atomic<Bytes> size_cap_;
  RecentUses uses_;

  std::mutex reclaiming_;
  std::mutex writing_;
  /// No live record in the recency table is older than this. Eviction starts its scan here, so that
  /// it need not step over the tombstones of earlier evictions.
  Stamp oldest_ = 0;
  /// Changing this needs both `writing_` and `totals_mutex_`. Either is enough to read it.
  Totals totals_;
  mutable std::mutex totals_mutex_;
};

}  // namespace stoker::cache
