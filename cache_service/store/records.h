#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "services/contracts/cache/cache_key.h"

/// The records in the store's tables, and their encodings, which docs/formats.md describes.
namespace stoker::cache {

/// A value up to this size is kept in its entry. A larger one becomes a blob, which entries with
/// equal values share. For small values, a blob's own records would cost more than sharing saves.
inline constexpr Bytes kMaxEmbeddedValue{512};

/// A time in nanoseconds since 1970, adjusted so that each is later than all before it in the
/// store.
using Stamp = std::uint64_t;

/// What the store knows about one cache key.
struct Entry {
  /// The digest of the value. It is also the key of the value's blob.
  Digest digest = {};
  /// The value's CRC-64, which is quicker to check than the digest.
  std::uint64_t checksum = 0;
  /// The size of the value, before compression.
  Bytes size = {};
  Stamp created = 0;
  Stamp used = 0;
  /// How long the value took to build, according to its writer.
  std::chrono::milliseconds cost{0};
  /// The compressed size of the key's fields, or zero if it has none.
  Bytes fields_size = {};
  /// A pinned entry is never evicted.
  bool pinned = false;
  /// The value itself, unless it is in a blob.
  std::string embedded = {};

  bool has_blob() const { return size > kMaxEmbeddedValue; }
};

/// Counts the entries that share a blob. The blob is erased when the count reaches zero.
struct BlobReference {
  std::uint64_t count = 0;
  /// What the blob takes on disk. It is zero if the blob was found corrupt and erased while entries
  /// still referred to it, which tells the next put of that value to write it again.
  Bytes stored_size = {};
};

/// Sums over the whole store, which every transaction keeps up to date.
struct Totals {
  std::uint64_t entries = 0;
  std::uint64_t pinned = 0;
  /// The size of all values, before sharing and compression.
  Bytes value_size = {};
  /// An upper estimate of the disk space that live records take.
  Bytes stored_size = {};
  /// The disk space that erased records take until the next compaction.
  Bytes garbage = {};
  Stamp last_stamp = 0;
};

/// Returns the key's address, `NAMESPACE:KEY`, by which entries are stored and sorted.
std::string address_of(const KeyView& key);
/// Splits an address again. The result points into `address`, and has no fields.
KeyView key_at(std::string_view address);

std::string encode(const Entry& entry);
std::string encode(const BlobReference& reference);
std::string encode(const Totals& totals);
std::string encode(Stamp stamp);

/// Each of these returns false if the bytes are not a record of that type.
bool decode(std::string_view bytes, Entry& entry);
bool decode(std::string_view bytes, BlobReference& reference);
bool decode(std::string_view bytes, Totals& totals);
bool decode(std::string_view bytes, Stamp& stamp);

}  // namespace stoker::cache
