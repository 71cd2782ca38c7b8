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

enum class Removal : std::uint8_t { kEvicted, kCleared, kCorrupt };

/// Told of each entry that goes, on the thread that removed it.
using RemovalObserver = std::function<void(std::string_view address, Removal why)>;

/// Keys and their values, in one open database. Equal values are stored once, every read is
/// checked, and the entries unused for longest make room for new ones.
/// Thread-safe; reads do not wait for writes. As durable as its `Database`.
class Store {
 public:
  enum class PutResult : std::uint8_t { kStored, kSame, kLost };

  struct Found {
    enum class State : std::uint8_t { kMissing, kCorrupt, kTooLarge, kRead };
    State state = State::kMissing;
    Entry entry = {};
  };

  /// A quick check of a large value is by its CRC-64, since a digest takes longer than the read.
  enum class Check : std::uint8_t { kQuick, kDigest };

  /// Returns whether to go on.
  using EntryVisitor = std::function<bool(std::string_view address, const Entry& entry)>;

  static Result<std::unique_ptr<Store>> open(const Database::Options& options, Database::Mode mode,
                                             const Clock& clock, RemovalObserver observer);
  ~Store();

  /// Shows `reader` the value if it is intact and no larger than `room`. A corrupt entry is
  /// removed.
  Result<Found> get(std::string_view address, Bytes room, const Database::Reader& reader,
                    Check check = Check::kQuick);
  Result<std::optional<Entry>> find(std::string_view address);
  /// Encoded; empty if the entry has none.
  Result<std::string> fields(std::string_view address);
  Status scan(std::string_view from, const EntryVisitor& visitor);
  /// Moves the entry to the back of the queue for eviction.
  void note_use(std::string_view address) { uses_.note(address); }

  /// Evicts nothing unless that makes enough room.
  Result<PutResult> put(const PutItem& put);
  Status set_pinned(std::string_view address, bool pinned);
  /// Whether there was an entry that could be removed.
  Result<bool> remove(std::string_view address, bool even_if_pinned);

  /// Writes some of the recent uses, and evicts a little if the store is over its cap. Returns
  /// whether there is more to evict.
  Result<bool> maintain();
  bool wants_reclaim() const;
  Status reclaim();

  void set_size_cap(Bytes cap) { size_cap_ = cap; }
  Totals totals() const;
  Database& database() { return *database_; }

 private:
  Store(std::unique_ptr<Database> database, const Totals& totals, Bytes size_cap,
        const Clock& clock, RemovalObserver observer);

  /// The part of the cap for live records. The rest is for the log and for garbage.
  Bytes budget() const { return {size_cap_.load().count / 5 * 4}; }
  Result<bool> read_intact(const Entry& entry, const Database::Reader& reader, Check check);

  // These need `writing_`.
  Status insert(std::string_view address, Entry entry, const std::optional<Entry>& replaced,
                std::string_view blob, std::string_view fields);
  Status discard_corrupt(std::string_view address, const Entry& entry);
  Status write_uses(std::size_t most);
  /// The oldest entries, dropped from `transaction` until it fits `target` or `most` are gone.
  struct Victims {
    std::vector<std::string> addresses;
    Stamp newest = 0;
  };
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
  /// No live record of the recency table is older, so eviction need not step over erased ones.
  Stamp oldest_ = 0;
  /// Changed under both `writing_` and `totals_mutex_`; read under either.
  Totals totals_;
  mutable std::mutex totals_mutex_;
};

}  // namespace stoker::cache
