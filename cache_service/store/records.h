#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "services/contracts/cache/cache_key.h"

/// The store's records and their encodings, as docs/formats.md gives them.
namespace stoker::cache {

/// A value this small lives in its entry, where sharing it would cost more than it saves.
inline constexpr Bytes kMaxEmbeddedValue{512};

/// Nanoseconds since 1970, made unique and increasing within a store.
using Stamp = std::uint64_t;

struct Entry {
  Digest digest = {};
  /// The value's CRC-64, taken with the digest.
  std::uint64_t checksum = 0;
  Bytes size = {};
  Stamp created = 0;
  Stamp used = 0;
  std::chrono::milliseconds cost{0};
  /// Of its record in the fields table, or zero if it has none.
  Bytes fields_size = {};
  bool pinned = false;
  std::string embedded = {};

  bool has_blob() const { return size > kMaxEmbeddedValue; }
};

struct BlobReference {
  std::uint64_t count = 0;
  /// Zero once the blob has been found corrupt and erased, so that the next put writes it again.
  Bytes stored_size = {};
};

struct Totals {
  std::uint64_t entries = 0;
  std::uint64_t pinned = 0;
  /// Of all values, before sharing and compression.
  Bytes value_size = {};
  /// What live records take on disk, reckoned from above.
  Bytes stored_size = {};
  /// What erased records take until they are reclaimed.
  Bytes garbage = {};
  Stamp last_stamp = 0;
};

/// A key with its namespace, by which entries are stored and sorted.
std::string address_of(const KeyView& key);
KeyView key_at(std::string_view address);

std::string encode(const Entry& entry);
std::string encode(const BlobReference& reference);
std::string encode(const Totals& totals);
std::string encode(Stamp stamp);

/// Each is false if the bytes are not such a record.
bool decode(std::string_view bytes, Entry& entry);
bool decode(std::string_view bytes, BlobReference& reference);
bool decode(std::string_view bytes, Totals& totals);
bool decode(std::string_view bytes, Stamp& stamp);

}  // namespace stoker::cache
