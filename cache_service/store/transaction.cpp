#include "cache_service/store/transaction.h"

#include <algorithm>

namespace stoker::cache {
namespace {

/// The fixed parts of the records and RocksDB's framing around them, rounded up.
constexpr Bytes kEntryOverhead{152};
constexpr Bytes kBlobOverhead{192};

Bytes footprint(std::string_view address, const Entry& entry) {
  const std::size_t tables = entry.fields_size.count > 0 ? 3 : 2;
  return kEntryOverhead + entry.fields_size +
         Bytes{tables * address.size() + entry.embedded.size()};
}

}  // namespace

Error undecodable(Database& database) {
  database.report_damage("a record cannot be decoded, or contradicts another");
  return database.trouble().error();
}

Transaction::Transaction(Database& database, const Totals& totals)
    : database_(database), batch_(database), totals_(totals) {}

Status Transaction::add(std::string_view address, const Entry& entry, std::string_view blob,
                        std::string_view fields) {
  if (entry.has_blob()) {
    STOKER_ASSIGN(Reference* const shared, reference(entry.digest));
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
  enter(address, entry);
  ++totals_.entries;
  totals_.value_size += entry.size;
  totals_.stored_size += footprint(address, entry);
  return {};
}

Status Transaction::drop(std::string_view address, const Entry& entry) {
  if (entry.has_blob()) {
    STOKER_ASSIGN(Reference* const shared, reference(entry.digest));
    if (shared->count == 0) {
      return undecodable(database_);
    }
    if (--shared->count == 0) {
      STOKER_TRY(condemn(entry.digest));
    }
  }
  if (entry.fields_size > Bytes{}) {
    batch_.erase(Table::kFields, address);
  }
  batch_.erase(Table::kEntries, address);
  leave(entry);
  --totals_.entries;
  totals_.value_size -= entry.size;
  discard(footprint(address, entry));
  return {};
}

void Transaction::update(std::string_view address, const Entry& before, const Entry& after) {
  leave(before);
  enter(address, after);
}

Status Transaction::condemn(const Digest& digest) {
  STOKER_ASSIGN(Reference* const shared, reference(digest));
  batch_.erase(Table::kBlobs, text_of(digest.bytes));
  discard(std::exchange(shared->stored_size, {}));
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

Result<Reference*> Transaction::reference(const Digest& digest) {
  if (const auto known = references_.find(digest); known != references_.end()) {
    return &known->second;
  }
  STOKER_ASSIGN(const auto stored,
                read_record<Reference>(database_, Table::kReferences, text_of(digest.bytes)));
  return &references_.emplace(digest, stored.value_or(Reference{})).first->second;
}

void Transaction::enter(std::string_view address, const Entry& entry) {
  batch_.put(Table::kEntries, address, encode(entry));
  totals_.last_stamp = std::max(totals_.last_stamp, entry.used);
  if (entry.pinned) {
    ++totals_.pinned;
  } else {
    batch_.put(Table::kRecency, encode(entry.used), address);
  }
}

void Transaction::leave(const Entry& entry) {
  if (entry.pinned) {
    --totals_.pinned;
  } else {
    batch_.erase(Table::kRecency, encode(entry.used));
  }
}

void Transaction::discard(Bytes size) {
  totals_.stored_size -= size;
  totals_.garbage += size;
}

}  // namespace stoker::cache
