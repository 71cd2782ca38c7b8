#include "cache_service/store/transaction.h"

#include <algorithm>

namespace stoker::cache {
namespace {

/// The disk space that the fixed parts of the records take, with RocksDB's framing, rounded up.
constexpr Bytes kEntryOverhead{152};
constexpr Bytes kBlobOverhead{192};

/// Estimates an entry's disk space, without its blob. Its address is stored in each table that it
/// is in.
Bytes footprint(std::string_view address, const Entry& entry) {
  const std::size_t tables = entry.fields_size.count > 0 ? 3 : 2;
  return kEntryOverhead + entry.fields_size +
         Bytes{tables * address.size() + entry.embedded.size()};
}

}  // namespace

Error report_bad_record(Database& database) {
  database.report_damage("a record cannot be decoded, or contradicts another");
  return database.failure().error();
}

Transaction::Transaction(Database& database, const Totals& totals)
    : database_(database), batch_(database), totals_(totals) {}

Status Transaction::add(std::string_view address, const Entry& entry, std::string_view blob,
                        std::string_view fields) {
  if (entry.has_blob()) {
    STOKER_ASSIGN(BlobReference* const shared, reference(entry.digest));
    ++shared->count;
    if (shared->stored_size == Bytes{}) {
      shared->stored_size = Bytes{blob.size()} + kBlobOverhead;
      totals_.stored_size += shared->stored_size;
      batch_.put(Table::kBlobs, text_of(entry.digest.bytes), blob);
    }
  }
  if (!fields.empty()) {
    batch_.put(Table::kFields, address, fields);
  }
  write_entry(address, entry);
  ++totals_.entries;
  totals_.value_size += entry.size;
  totals_.stored_size += footprint(address, entry);
  return {};
}

Status Transaction::drop(std::string_view address, const Entry& entry) {
  if (entry.has_blob()) {
    STOKER_ASSIGN(BlobReference* const shared, reference(entry.digest));
    if (shared->count == 0) {
      return report_bad_record(database_);
    }
    if (--shared->count == 0) {
      STOKER_TRY(erase_blob(entry.digest));
    }
  }
  if (entry.fields_size > Bytes{}) {
    batch_.erase(Table::kFields, address);
  }
  batch_.erase(Table::kEntries, address);
  remove_from_recency(entry);
  --totals_.entries;
  totals_.value_size -= entry.size;
  count_as_garbage(footprint(address, entry));
  return {};
}

void Transaction::update(std::string_view address, const Entry& before, const Entry& after) {
  remove_from_recency(before);
  write_entry(address, after);
}

Status Transaction::erase_blob(const Digest& digest) {
  STOKER_ASSIGN(BlobReference* const shared, reference(digest));
  batch_.erase(Table::kBlobs, text_of(digest.bytes));
  count_as_garbage(std::exchange(shared->stored_size, {}));
  return {};
}

Status Transaction::commit() {
  for (const auto& [digest, shared] : references_) {
    if (shared.count == 0) {
      batch_.erase(Table::kReferences, text_of(digest.bytes));
    } else {
      batch_.put(Table::kReferences, text_of(digest.bytes), encode(shared));
    }
  }
  batch_.put(Table::kTotals, kTotalsKey, encode(totals_));
  return database_.write(batch_);
}

Result<BlobReference*> Transaction::reference(const Digest& digest) {
  if (const auto known = references_.find(digest); known != references_.end()) {
    return &known->second;
  }
  STOKER_ASSIGN(const auto stored,
                read_record<BlobReference>(database_, Table::kReferences, text_of(digest.bytes)));
  return &references_.emplace(digest, stored.value_or(BlobReference{})).first->second;
}

void Transaction::write_entry(std::string_view address, const Entry& entry) {
  batch_.put(Table::kEntries, address, encode(entry));
  totals_.last_stamp = std::max(totals_.last_stamp, entry.used);
  if (entry.pinned) {
    ++totals_.pinned;
  } else {
    batch_.put(Table::kRecency, encode(entry.used), address);
  }
}

void Transaction::remove_from_recency(const Entry& entry) {
  if (entry.pinned) {
    --totals_.pinned;
  } else {
    batch_.erase(Table::kRecency, encode(entry.used));
  }
}

void Transaction::count_as_garbage(Bytes size) {
  totals_.stored_size -= size;
  totals_.garbage += size;
}

}  // namespace stoker::cache
