#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/digest.h"
#include "stoker/cache.h"

/// The rules for namespaces, cache keys and their fields, which both the client and the daemon
/// apply.
namespace stoker::cache {

/// The limit on the encoded fields of one key.
inline constexpr Bytes kMaxFieldsSize = mebibytes(1);
/// The most keys in one request.
inline constexpr std::size_t kMaxBatch = 1024;

/// A cache key with its namespace, as it is sent and stored. It borrows its strings.
struct KeyView {
  std::string_view space;
  std::string_view name;
  /// The key's fields, as `encode_fields` gives them. They only explain misses, and may be left
  /// out.
  std::string_view fields = {};
};

/// A value to store under a cache key. Like the key, it borrows its bytes.
struct PutItem {
  KeyView key;
  std::string_view value;
  /// Whether to overwrite a different value. Otherwise the key's first value stays.
  bool replace = false;
  /// Whether to exempt the entry from eviction.
  bool pin = false;
  /// How long the value took to build. Hits add it up as time saved.
  std::chrono::milliseconds cost{0};
};

/// Each of these checks returns `InvalidArgument`, with a message that states the rule.
Status check_namespace(std::string_view space);
Status check_key(const KeyView& key);
Status check_value_size(std::string_view name, std::uint64_t size);

/// Returns the value of STOKER_CACHE_NAMESPACE, once checked, or `fallback` if it is not set.
Result<std::string> namespace_from_environment(std::string_view fallback);

/// Encodes fields within `kMaxFieldsSize`. A long name or value is cut short and ends in its
/// digest, so that different ones stay different. Fields that do not fit are replaced by one digest
/// of them all.
std::string encode_fields(std::span<const Field> fields);
/// Returns nothing if `encoded` is malformed.
std::optional<std::vector<Field>> decode_fields(std::string_view encoded);

}  // namespace stoker::cache
