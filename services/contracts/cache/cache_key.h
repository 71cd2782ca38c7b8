#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/digest.h"
#include "stoker/cache.h"

/// The rules for namespaces, keys and fields, which client and daemon both apply.
namespace stoker::cache {

inline constexpr Bytes kMaxFieldsSize = mebibytes(1);
/// The most keys in one request.
inline constexpr std::size_t kMaxBatch = 1024;

/// A key as it travels and is stored. It borrows its parts.
struct KeyView {
  std::string_view space;
  std::string_view name;
  /// From `encode_fields`.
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

Status check_namespace(std::string_view space);
/// STOKER_CACHE_NAMESPACE, or `fallback` if that is not set.
Result<std::string> namespace_from_environment(std::string_view fallback);
Status check_key(const KeyView& key);
Status check_value_size(std::string_view name, std::uint64_t size);

/// Long texts are cut short and end in their digest, so that unequal ones stay unequal. Fields
/// past `kMaxFieldsSize` are folded into one.
std::string encode_fields(std::span<const Field> fields);
std::optional<std::vector<Field>> decode_fields(std::string_view encoded);

}  // namespace stoker::cache
