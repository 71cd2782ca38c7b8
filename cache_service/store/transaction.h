#pragma once

#include <map>
#include <optional>

#include "cache_service/store/database.h"
#include "cache_service/store/records.h"

namespace stoker::cache {

/// The key of the only record in `Table::kTotals`.
inline constexpr std::string_view kTotalsKey = "totals";

/// Marks the database as damaged because a record makes no sense, and returns the error to report.
Error report_bad_record(Database& database);

/// Reads and decodes one record, and returns nothing if there is none. A record that cannot be
/// decoded marks the database as damaged.
template <class Record>
Result<std::optional<Record>> read_record(Database& database, Table table, std::string_view key) {
  Record record;
  bool decoded = false;
  STOKER_ASSIGN(const bool found, database.read(table, key, [&](std::string_view bytes) {
    decoded = decode(bytes, record);
  }));
  if (found && !decoded) {
    return report_bad_record(database);
  }
  return found ? std::optional(std::move(record)) : std::nullopt;
}

/// A set of changes to entries that is written atomically. It updates all the tables and the totals
/// together, so that they always agree. Destroying it without `commit` changes nothing.
///
/// It takes no locks: the caller must keep other writers out from construction until `commit`.
class Transaction {
 public:
  Transaction(Database& database, const Totals& totals);

  /// Adds an entry. `blob` and `fields` must already be compressed. The address must have no entry,
  /// unless this transaction has dropped it.
  Status add(std::string_view address, const Entry& entry, std::string_view blob,
             std::string_view fields);
  /// Removes an entry, and its blob if no other entry shares that.
  Status drop(std::string_view address, const Entry& entry);
  /// Rewrites an entry. Only `used` and `pinned` may differ between `before` and `after`.
  void update(std::string_view address, const Entry& before, const Entry& after);
  /// Erases a blob even if entries still refer to it, as is needed when it is corrupt.
  Status erase_blob(const Digest& digest);

  /// The store's totals as they will be after `commit`.
  Totals& totals() { return totals_; }
  Status commit();

 private:
  Result<BlobReference*> reference(const Digest& digest);
  void write_entry(std::string_view address, const Entry& entry);
  void remove_from_recency(const Entry& entry);
  void count_as_garbage(Bytes size);

  Database& database_;
  Database::Batch batch_;
  Totals totals_;
  /// The reference counts that this transaction has changed. `commit` writes them.
  std::map<Digest, BlobReference> references_;
};

}  // namespace stoker::cache
