#include "services/contracts/checkpoint/nans.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <map>
#include <set>

#include "services/contracts/checkpoint/crc32.h"

namespace stoker::checkpoint {
namespace {

/// A manifest names at most this many tensors with NaNs, so that it stays small. Steps that have
/// more are compared by the named ones alone.
constexpr size_t kMostKeysNamed = 4096;

/// In most formats a NaN is any value whose bits, less the sign, exceed those of `largest`.
template <class Bits>
[[gnu::always_inline]] inline bool any_above(ByteView elements, Bits largest) {
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max() / 2;
  constexpr size_t kBlock = 512;
  constexpr size_t kCacheLine = 64;
  constexpr size_t kPrefetchDistance = 4096;
  const auto is_above = [&](size_t offset) {
    Bits bits = 0;
    std::memcpy(&bits, elements.data() + offset, sizeof bits);
    // SSE compares only signed numbers, and neither of these has its top bit set.
    using Signed = std::make_signed_t<Bits>;
    return static_cast<Bits>(static_cast<Signed>(bits & kMagnitude) > static_cast<Signed>(largest));
  };
  Bits found = 0;
  size_t at = 0;
  // The inner loop has a fixed length and no exit, so that the compiler vectorizes it.
  for (; found == 0 && at + kBlock <= elements.size(); at += kBlock) {
    // The processor's own prefetching stops at each page. The hint also spares the trainer's cache.
    for (size_t line = 0; line < kBlock; line += kCacheLine) {
      __builtin_prefetch(elements.data() + at + line + kPrefetchDistance, 0, 0);
    }
    for (size_t i = 0; i < kBlock / sizeof(Bits); ++i) {
      found |= is_above(at + (i * sizeof(Bits)));
    }
  }
  for (; found == 0 && at + sizeof(Bits) <= elements.size(); at += sizeof(Bits)) {
    found = is_above(at);
  }
  return found != 0;
}

bool any_is(ByteView elements, int pattern) {
  return !elements.empty() && std::memchr(elements.data(), pattern, elements.size()) != nullptr;
}

}  // namespace

bool has_nan(const Dtype& dtype, ByteView elements) {
  const std::string_view name = dtype.name;
  if (name == "float32" || name == "complex64") {
    return any_above<uint32_t>(elements, 0x7f800000);
  }
  if (name == "bfloat16" || name == "bcomplex32") {
    return any_above<uint16_t>(elements, 0x7f80);
  }
  if (name == "float16" || name == "complex32") {
    return any_above<uint16_t>(elements, 0x7c00);
  }
  if (name == "float64" || name == "complex128") {
    return any_above<uint64_t>(elements, 0x7ff0000000000000);
  }
  if (name == "float8_e5m2" || name == "float8_e4m3fn") {
    return any_above<uint8_t>(elements, name == "float8_e5m2" ? 0x7c : 0x7e);
  }
  // Each of the remaining formats has one pattern for a NaN.
  if (name.ends_with("fnuz")) {
    return any_is(elements, 0x80);
  }
  return name == "float8_e8m0fnu" && any_is(elements, 0xff);
}

void mark_nans(std::span<const Item> items, std::span<const size_t> positions, Layout& layout) {
  for (const size_t position : positions) {
    layout.records[position].has_nan = true;
  }
  for (size_t i = 0; i < items.size(); ++i) {
    layout.records[i].has_nan = layout.records[items[i].alias_of.value_or(i)].has_nan;
  }
}

uint32_t key_hash(std::string_view key) { return crc32(key); }

NanSummary summarize_nans(std::span<const Part> parts) {
  std::set<uint32_t> keys;
  std::map<uint32_t, std::set<uint32_t>> parameters_by_optimizer;
  for (const Part& part : parts) {
    for (size_t i = 0; i < part.items.size(); ++i) {
      const Item& item = part.items[i];
      if (part.layout.records[i].has_nan) {
        keys.insert(key_hash(item.key));
      }
      if (item.optimizer) {
        parameters_by_optimizer[*item.optimizer].insert(key_hash(item.key));
      }
    }
  }
  NanSummary summary{{keys.begin(), keys.end()}};
  summary.keys.resize(std::min(keys.size(), kMostKeysNamed));
  for (const auto& [optimizer, parameters] : parameters_by_optimizer) {
    const auto with_nans =
        std::ranges::count_if(parameters, [&](uint32_t key) { return keys.contains(key); });
    summary.has_diverged = summary.has_diverged || 2 * with_nans > std::ssize(parameters);
  }
  return summary;
}

}  // namespace stoker::checkpoint
