#pragma once

#include <array>
#include <cstring>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "common/bytes.h"

namespace stoker {

/// A BLAKE2b-256 hash, which is strong enough to stand for the identity of the bytes.
struct Digest {
  std::array<std::byte, 32> bytes{};

  static Digest of(ByteView data);
  static Digest of(std::string_view text) { return of(bytes_of(text)); }
  /// These parse a digest, and return nothing unless given 32 bytes or 64 hexadecimal digits.
  static std::optional<Digest> from_bytes(ByteView raw);
  static std::optional<Digest> from_hex(std::string_view text);

  std::string hex() const;
  auto operator<=>(const Digest&) const = default;
};

/// Digests data that comes in pieces.
class Hasher {
 public:
  Hasher();
  Hasher& update(ByteView data);
  /// Adds the length and then the text, so that no two lists of fields give the same digest.
  Hasher& field(std::string_view text);
  Hasher& field(const Digest& digest) { return field(text_of(digest.bytes)); }
  /// Returns the digest. The hasher must not be used afterwards.
  Digest finish();

 private:
  alignas(64) std::array<std::byte, 384> state_{};
};

std::string to_hex(ByteView bytes);

}  // namespace stoker

template <>
struct std::hash<stoker::Digest> {
  std::size_t operator()(const stoker::Digest& digest) const noexcept {
    std::size_t prefix = 0;
    std::memcpy(&prefix, digest.bytes.data(), sizeof prefix);
    return prefix;
  }
};
