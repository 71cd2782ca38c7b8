#include "common/digest.h"

#include <sodium.h>

#include <algorithm>
#include <cstdint>

namespace stoker {
namespace {

using State = crypto_generichash_blake2b_state;

unsigned char* unsigned_chars(std::byte* bytes) { return reinterpret_cast<unsigned char*>(bytes); }
const unsigned char* unsigned_chars(const std::byte* bytes) {
  return reinterpret_cast<const unsigned char*>(bytes);
}

}  // namespace

Digest Digest::of(ByteView data) { return Hasher().update(data).finish(); }

std::optional<Digest> Digest::from_bytes(ByteView raw) {
  Digest digest;
  if (raw.size() != digest.bytes.size()) {
    return std::nullopt;
  }
  std::ranges::copy(raw, digest.bytes.begin());
  return digest;
}

std::optional<Digest> Digest::from_hex(std::string_view text) {
  Digest digest;
  if (text.size() != 2 * digest.bytes.size() ||
      sodium_hex2bin(unsigned_chars(digest.bytes.data()), digest.bytes.size(), text.data(),
                     text.size(), nullptr, nullptr, nullptr) != 0) {
    return std::nullopt;
  }
  return digest;
}

std::string Digest::hex() const { return to_hex(bytes); }

Hasher::Hasher() {
  static_assert(sizeof(State) <= sizeof state_ && alignof(State) <= alignof(Hasher));
  // Picks the fastest implementation for this CPU.
  [[maybe_unused]] static const int initialized = sodium_init();
  crypto_generichash_blake2b_init(reinterpret_cast<State*>(state_.data()), nullptr, 0,
                                  sizeof(Digest));
}

Hasher& Hasher::update(ByteView data) {
  crypto_generichash_blake2b_update(reinterpret_cast<State*>(state_.data()),
                                    unsigned_chars(data.data()), data.size());
  return *this;
}

Hasher& Hasher::field(std::string_view text) {
  const std::uint64_t length = text.size();
  return update(std::as_bytes(std::span(&length, 1))).update(bytes_of(text));
}

Digest Hasher::finish() {
  Digest digest;
  crypto_generichash_blake2b_final(reinterpret_cast<State*>(state_.data()),
                                   unsigned_chars(digest.bytes.data()), digest.bytes.size());
  return digest;
}

std::string to_hex(ByteView bytes) {
  std::string text(2 * bytes.size(), '\0');
  sodium_bin2hex(text.data(), text.size() + 1, unsigned_chars(bytes.data()), bytes.size());
  return text;
}

}  // namespace stoker
