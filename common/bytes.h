#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "common/result.h"

namespace stoker {

/// An amount of memory or storage.
struct Bytes {
  std::uint64_t count = 0;

  auto operator<=>(const Bytes&) const = default;
  constexpr Bytes& operator+=(Bytes other) {
    count += other.count;
    return *this;
  }
  constexpr Bytes& operator-=(Bytes other) {
    count -= other.count;
    return *this;
  }
  friend constexpr Bytes operator+(Bytes a, Bytes b) { return a += b; }
  friend constexpr Bytes operator-(Bytes a, Bytes b) { return a -= b; }
};

constexpr Bytes kibibytes(std::uint64_t count) { return {count << 10U}; }
constexpr Bytes mebibytes(std::uint64_t count) { return {count << 20U}; }
constexpr Bytes gibibytes(std::uint64_t count) { return {count << 30U}; }

/// Formats a size for people, rounded: "11.2 GiB".
std::string to_string(Bytes size);
/// Reads "4096", "512 MiB", "1.5gb" and the like. GB is 10^9; G and GiB are 2^30.
Result<Bytes> parse_bytes(std::string_view text);

/// Bytes that belong to someone else, who must keep them alive while the view is used.
using ByteView = std::span<const std::byte>;

inline ByteView bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view text_of(ByteView bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace stoker

template <>
struct fmt::formatter<stoker::Bytes> : fmt::formatter<fmt::string_view> {
  fmt::appender format(stoker::Bytes size, fmt::format_context& context) const;
};
