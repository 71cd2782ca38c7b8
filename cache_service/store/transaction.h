#pragma once

#include <map>
#include <optional>

#include "cache_service/store/database.h"
#include "cache_service/store/records.h"

namespace stoker::cache {

inline constexpr std::string_view kTotalsKey = "totals";

/// Marks the database as damaged, and says why.
Error report_bad_record(Database& database);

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

/// Changes to entries, which keep every table and the totals in step and land all at once. The
/// caller keeps other writers out from construction to `commit`.
class Transaction {
 public:
  Transaction(Database& database, const Totals& totals);

  /// `blob` and `fields` are compressed. The address must be free, or dropped in this transaction.
  Status add(std::string_view address, const Entry& entry, std::string_view blob,
             std::string_view fields);
  Status drop(std::string_view address, const Entry& entry);
  /// For a change of `used` or `pinned` only.
  void update(std::string_view address, const Entry& before, const Entry& after);
  /// Erases a corrupt blob even if other entries refer to it.
  Status erase_blob(const Digest& digest);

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
  std::map<Digest, BlobReference> references_;
};

}  // namespace stoker::cache
