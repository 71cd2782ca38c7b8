#include "cache_service/store/store.h"

#include <isa-l/crc64.h>

#include <algorithm>
#include <limits>

#include "cache_service/store/rocksdb_memory.h"
#include "common/text.h"
#include "common/vector_registers.h"
#include "services/contracts/cache/compression.h"

namespace stoker::cache {
namespace {

constexpr std::size_t kAll = std::numeric_limits<std::size_t>::max();
/// The most entries that one step of background work changes, since writers wait while it runs.
constexpr std::size_t kMaintenanceStep = 2048;
constexpr Bytes kLargestDigestedOnRead = kibibytes(64);

std::uint64_t checksum_of(std::string_view value) {
  const std::uint64_t crc =
      crc64_ecma_refl(0, reinterpret_cast<const unsigned char*>(value.data()), value.size());
  clear_upper_vector_registers();
  return crc;
}

/// Most of the time to read a large value goes on decompressing it, so those get the faster codec.
Codec codec_for(std::string_view value) {
  return value.size() >= mebibytes(1).count ? Codec::kLz4 : Codec::kZstd;
}

}  // namespace

Result<std::unique_ptr<Store>> Store::open(const Database::Options& options, Database::Mode mode,
                                           const Clock& clock, RemovalObserver observer) {
  STOKER_ASSIGN(auto database, Database::open(options, mode));
  const auto totals = read_record<Totals>(*database, Table::kTotals, kTotalsKey);
  if (!totals && mode == Database::Mode::kReadWrite) {
    return totals.error();
  }
  return std::unique_ptr<Store>(new Store(std::move(database),
                                          totals ? totals->value_or(Totals{}) : Totals{},
                                          options.size_cap, clock, std::move(observer)));
}

Store::Store(std::unique_ptr<Database> database, const Totals& totals, Bytes size_cap,
             const Clock& clock, RemovalObserver observer)
    : database_(std::move(database)),
      observer_(std::move(observer)),
      size_cap_(size_cap),
      uses_(clock, totals.last_stamp),
      totals_(totals) {}

Store::~Store() { (void)write_uses(kAll); }

Result<Store::Found> Store::get(std::string_view address, Bytes room,
                                const Database::Reader& reader, Check check) {
  using State = Found::State;
  // The first try takes no lock, so its blob may be missing only because a writer has just removed
  // the entry. A value counts as corrupt only if it also fails a second try, with writers locked
  // out.
  std::unique_lock lock(writing_, std::defer_lock);
  while (true) {
    STOKER_ASSIGN(auto entry, find(address));
    if (!entry) {
      return Found{};
    }
    if (entry->size > room) {
      return Found{State::kTooLarge, *std::move(entry)};
    }
    STOKER_ASSIGN(const bool intact, read_intact(*entry, reader, check));
    if (intact) {
      return Found{State::kRead, *std::move(entry)};
    }
    if (lock.owns_lock()) {
      // If the removal cannot be written, the next read finds the same corruption and tries again.
      (void)discard_corrupt(address, *entry);
      observer_(address, Removal::kCorrupt);
      return Found{State::kCorrupt};
    }
    lock.lock();
  }
}

Result<bool> Store::read_intact(const Entry& entry, const Database::Reader& reader, Check check) {
  bool intact = false;
  const bool quick = check == Check::kQuick && entry.size > kLargestDigestedOnRead;
  const auto offer = [&](std::string_view value) {
    intact = value.size() == entry.size.count &&
             (quick ? checksum_of(value) == entry.checksum : Digest::of(value) == entry.digest);
    if (intact) {
      reader(value);
    }
  };
  if (!entry.has_blob()) {
    offer(entry.embedded);
    return intact;
  }
  // RocksDB reads the blob and then copies it, so it needs twice the value's size.
  try_allocating(2 * entry.size.count);
  const auto read = database_->read(
      Table::kBlobs, text_of(entry.digest.bytes),
      [&](std::string_view blob) {
        std::string scratch;
        if (const auto value = decompress(blob, entry.size, scratch)) {
          offer(*value);
        }
      },
      !quick);
  if (!read && read.error().code != Code::kCorrupt) {
    return read.error();
  }
  return intact;
}

Result<std::optional<Entry>> Store::find(std::string_view address) {
  return read_record<Entry>(*database_, Table::kEntries, address);
}

Result<std::string> Store::fields(std::string_view address) {
  std::string encoded;
  STOKER_TRY(database_->read(Table::kFields, address, [&](std::string_view compressed) {
    std::string scratch;
    if (const auto plain = decompress(compressed, kMaxFieldsSize, scratch)) {
      encoded = *plain;
    }
  }));
  return encoded;
}

Status Store::scan(std::string_view from, const EntryVisitor& visitor) {
  Entry entry;
  bool decoded = true;
  STOKER_TRY(
      database_->scan(Table::kEntries, from, [&](std::string_view address, std::string_view bytes) {
        decoded = decode(bytes, entry);
        return decoded && visitor(address, entry);
      }));
  return decoded ? Status() : report_bad_record(*database_);
}

Result<Store::PutResult> Store::put(const PutItem& put) {
  const std::string address = address_of(put.key);
  Entry entry{.digest = Digest::of(put.value),
              .checksum = checksum_of(put.value),
              .size = {put.value.size()},
              .cost = put.cost,
              .pinned = put.pin};

  // A key keeps its first value, but only if that is intact. Reading it removes it if it is not.
  STOKER_ASSIGN(const Found first, get(address, Bytes{kMaxValueSize}, [](std::string_view) {}));
  std::optional<Entry> existing;
  if (first.state == Found::State::kRead) {
    existing = first.entry;
  }
  const auto stays = [&] { return existing && (!put.replace || existing->digest == entry.digest); };

  if (!stays()) {
    // Compress before taking the lock, so that other writers do not wait for that.
    const std::string blob = entry.has_blob() ? compress(put.value, codec_for(put.value)) : "";
    const std::string fields = put.key.fields.empty() ? "" : compress(put.key.fields);
    entry.embedded = entry.has_blob() ? "" : put.value;
    entry.fields_size = {fields.size()};

    const std::scoped_lock lock(writing_);
    STOKER_TRY(database_->failure());
    if (totals_.stored_size + entry.size + entry.fields_size + kibibytes(4) > budget()) {
      // This put may evict, so bring the order of use up to date first.
      STOKER_TRY(write_uses(kAll));
    }
    // Another writer may have stored the key since the check above.
    STOKER_ASSIGN(existing, find(address));
    if (!stays()) {
      STOKER_TRY(insert(address, std::move(entry), existing, blob, fields));
      return PutResult::kStored;
    }
  }
  uses_.note(address);
  if (put.pin) {
    STOKER_TRY(set_pinned(address, true));
  }
  return existing && existing->digest == entry.digest ? PutResult::kSame : PutResult::kLost;
}

Status Store::insert(std::string_view address, Entry entry, const std::optional<Entry>& replaced,
                     std::string_view blob, std::string_view fields) {
  const auto refusal = [&](std::string_view why) {
    return fail(Code::kOverloaded,
                "{} needs {} of the cache, whose cap of {} leaves {} for entries{}",
                printable(key_at(address).name), Bytes{blob.size() + entry.embedded.size()},
                size_cap_.load(), budget(), why);
  };
  if (Bytes{blob.size()} > budget()) {
    return refusal("; raise cache.size_cap");
  }
  Transaction transaction(*database_, totals_);
  if (replaced) {
    STOKER_TRY(transaction.drop(address, *replaced));
    entry.pinned = entry.pinned || replaced->pinned;
  }
  entry.created = entry.used = uses_.stamp();
  STOKER_TRY(transaction.add(address, entry, blob, fields));

  // If the cap was lowered and the store is still over it, this put only makes room for itself.
  // `maintain` evicts the rest in the background.
  const Bytes target = std::max(budget(), totals_.stored_size);
  STOKER_ASSIGN(const Victims victims, evict(transaction, target, address, kAll));
  if (transaction.totals().stored_size > target) {
    return refusal(", and pinned ones fill that; unpin some or raise cache.size_cap");
  }
  return commit(transaction, victims);
}

Status Store::set_pinned(std::string_view address, bool pinned) {
  const std::scoped_lock lock(writing_);
  STOKER_ASSIGN(const auto before, find(address));
  if (!before || before->pinned == pinned) {
    return {};
  }
  Entry after = *before;
  after.pinned = pinned;
  after.used = uses_.stamp();
  Transaction transaction(*database_, totals_);
  transaction.update(address, *before, after);
  return commit(transaction);
}

Result<bool> Store::remove(std::string_view address, bool even_if_pinned) {
  const std::scoped_lock lock(writing_);
  STOKER_ASSIGN(const auto entry, find(address));
  if (!entry || (entry->pinned && !even_if_pinned)) {
    return false;
  }
  Transaction transaction(*database_, totals_);
  STOKER_TRY(transaction.drop(address, *entry));
  STOKER_TRY(commit(transaction));
  observer_(address, Removal::kCleared);
  return true;
}

Status Store::discard_corrupt(std::string_view address, const Entry& entry) {
  Transaction transaction(*database_, totals_);
  STOKER_TRY(transaction.drop(address, entry));
  if (entry.has_blob()) {
    STOKER_TRY(transaction.erase_blob(entry.digest));
  }
  return commit(transaction);
}

Result<bool> Store::maintain() {
  const std::scoped_lock lock(writing_);
  const bool over = totals_.stored_size > budget();
  STOKER_TRY(write_uses(over ? kAll : kMaintenanceStep));
  if (!over) {
    return false;
  }
  Transaction transaction(*database_, totals_);
  STOKER_ASSIGN(const Victims victims, evict(transaction, budget(), {}, kMaintenanceStep));
  if (!victims.addresses.empty()) {
    STOKER_TRY(commit(transaction, victims));
  }
  return victims.addresses.size() == kMaintenanceStep;
}

Status Store::write_uses(std::size_t most) {
  const auto uses = uses_.take(most);
  if (uses.empty()) {
    return {};
  }
  Transaction transaction(*database_, totals_);
  for (const auto& [address, stamp] : uses) {
    STOKER_ASSIGN(const auto before, find(address));
    if (before && before->used < stamp) {
      Entry after = *before;
      after.used = stamp;
      transaction.update(address, *before, after);
    }
  }
  return commit(transaction);
}

Result<Store::Victims> Store::evict(Transaction& transaction, Bytes target, std::string_view spared,
                                    std::size_t most) {
  Victims victims;
  const auto wanted = [&] {
    return transaction.totals().stored_size > target && victims.addresses.size() < most;
  };
  if (!wanted()) {
    return victims;
  }
  const auto drop = [&](std::string_view stamp, std::string_view address) -> Status {
    STOKER_ASSIGN(const auto entry, find(address));
    if (!entry || !decode(stamp, victims.newest) || entry->used != victims.newest) {
      return report_bad_record(*database_);
    }
    victims.addresses.emplace_back(address);
    return transaction.drop(address, *entry);
  };
  Status dropped;
  STOKER_TRY(database_->scan(Table::kRecency, encode(oldest_),
                             [&](std::string_view stamp, std::string_view address) {
                               if (address != spared) {
                                 dropped = drop(stamp, address);
                               }
                               return dropped.ok() && wanted();
                             }));
  STOKER_TRY(dropped);
  return victims;
}

Status Store::commit(Transaction& transaction, const Victims& victims) {
  STOKER_TRY(commit(transaction));
  oldest_ = std::max(oldest_, victims.newest);
  for (const std::string& address : victims.addresses) {
    observer_(address, Removal::kEvicted);
  }
  return {};
}

Status Store::commit(Transaction& transaction) {
  STOKER_TRY(transaction.commit());
  const std::scoped_lock lock(totals_mutex_);
  totals_ = transaction.totals();
  return {};
}

bool Store::wants_reclaim() const { return totals().garbage.count > size_cap_.load().count / 16; }

Status Store::reclaim() {
  const std::scoped_lock one_at_a_time(reclaiming_);
  const Bytes garbage = totals().garbage;
  STOKER_TRY(database_->reclaim());
  const std::scoped_lock lock(writing_);
  Transaction transaction(*database_, totals_);
  transaction.totals().garbage -= garbage;
  return commit(transaction);
}

Totals Store::totals() const {
  const std::scoped_lock lock(totals_mutex_);
  return totals_;
}

}  // namespace stoker::cache
