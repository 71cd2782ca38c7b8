#include "services/contracts/cache/cache_key.h"

#include <algorithm>

#include "common/process/subprocess.h"
#include "common/text.h"
#include "services/contracts/cache/packing.h"

namespace stoker::cache {
namespace {

constexpr std::size_t kMaxNamespaceSize = 64;
constexpr std::size_t kMaxFieldText = 512;

std::string quoted_start(std::string_view text) {
  return fmt::format("'{}{}'", printable(text.substr(0, 80)), text.size() > 80 ? "..." : "");
}

std::string shortened(std::string_view text) {
  if (text.size() <= kMaxFieldText) {
    return std::string(text);
  }
  return fmt::format("{}... #{:.16}", text.substr(0, kMaxFieldText - 21), Digest::of(text).hex());
}

Digest digest_of(std::span<const Field> fields) {
  Hasher hasher;
  for (const Field& field : fields) {
    hasher.field(field.name).field(field.value);
  }
  return hasher.finish();
}

}  // namespace

Key Key::from_fields(std::string_view kind, std::vector<Field> fields) {
  std::string name = fmt::format("{}/{}", kind, digest_of(fields).hex());
  return {std::move(name), std::move(fields)};
}

Status check_namespace(std::string_view space) {
  const auto allowed = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '.' ||
           c == '_' || c == '-';
  };
  if (space.empty() || space.size() > kMaxNamespaceSize || !std::ranges::all_of(space, allowed)) {
    return fail(Code::kInvalidArgument,
                "{} is not a cache namespace; use 1 to {} ASCII letters, digits, '.', '_' and '-'",
                quoted_start(space), kMaxNamespaceSize);
  }
  return {};
}

Result<std::string> namespace_from_environment(std::string_view fallback) {
  constexpr const char* kVariable = "STOKER_CACHE_NAMESPACE";
  const auto space = environment_variable(kVariable);
  if (!space) {
    return std::string(fallback);
  }
  if (const Status valid = check_namespace(*space); !valid) {
    return within(kVariable, valid.error());
  }
  return *space;
}

Status check_key(const KeyView& key) {
  STOKER_TRY(check_namespace(key.space));
  if (key.name.empty() || key.name.size() > kMaxKeySize) {
    return fail(Code::kInvalidArgument, "the cache key {} has {} bytes; it must have 1 to {}",
                quoted_start(key.name), key.name.size(), kMaxKeySize);
  }
  Unpacker fields(key.fields);
  while (key.fields.size() <= kMaxFieldsSize.count && !fields.at_end()) {
    fields.text();
    fields.text();
  }
  if (!fields.ok() || !fields.at_end()) {
    return fail(Code::kInvalidArgument, "the fields of the cache key {} are malformed or over {}",
                quoted_start(key.name), kMaxFieldsSize);
  }
  return {};
}

Status check_value_size(std::string_view name, std::uint64_t size) {
  if (size > kMaxValueSize) {
    return fail(Code::kInvalidArgument, "the value of {} has {} bytes; the cache takes at most {}",
                quoted_start(name), size, Bytes{kMaxValueSize});
  }
  return {};
}

std::string encode_fields(std::span<const Field> fields) {
  Packer out;
  while (!fields.empty() && out.size() + 4 * kMaxFieldText < kMaxFieldsSize.count) {
    out.text(shortened(fields.front().name)).text(shortened(fields.front().value));
    fields = fields.subspan(1);
  }
  if (!fields.empty()) {
    out.text("(further fields)").text(digest_of(fields).hex());
  }
  return out.take();
}

std::optional<std::vector<Field>> decode_fields(std::string_view encoded) {
  std::vector<Field> fields;
  Unpacker in(encoded);
  while (!in.at_end()) {
    fields.push_back({std::string(in.text()), std::string(in.text())});
  }
  return in.ok() ? std::optional(std::move(fields)) : std::nullopt;
}

}  // namespace stoker::cache
