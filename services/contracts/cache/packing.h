#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "common/digest.h"

namespace stoker::cache {

/// Builds a binary record by appending to a string. Integers are big-endian, so that records sort
/// by their bytes as the numbers would.
class Packer {
 public:
  template <std::unsigned_integral Number>
  Packer& number(Number value) {
    for (std::size_t byte = sizeof value; byte-- > 0;) {
      bytes_.push_back(static_cast<char>(value >> (8 * byte)));
    }
    return *this;
  }
  Packer& raw(std::string_view bytes) {
    bytes_.append(bytes);
    return *this;
  }
  Packer& digest(const Digest& digest) { return raw(text_of(digest.bytes)); }
  /// Appends the text's length, which must fit in 32 bits, and then the text.
  Packer& text(std::string_view text) {
    return number(static_cast<std::uint32_t>(text.size())).raw(text);
  }

  std::size_t size() const { return bytes_.size(); }
  /// Returns the record, and leaves the packer empty.
  std::string take() { return std::exchange(bytes_, {}); }

 private:
  std::string bytes_;
};

/// Reads what a `Packer` wrote. The bytes must outlive it and the views that it returns. A read
/// past the end returns zero or an empty value and makes `ok` false, so a caller need only check
/// once, after its last read.
class Unpacker {
 public:
  explicit Unpacker(std::string_view bytes) : rest_(bytes) {}

  template <std::unsigned_integral Number>
  Number number() {
    std::uint64_t value = 0;
    for (const char byte : raw(sizeof(Number))) {
      value = value << 8U | static_cast<unsigned char>(byte);
    }
    return static_cast<Number>(value);
  }
  std::string_view raw(std::size_t size) {
    if (size > rest_.size()) {
      ok_ = false;
      rest_ = {};
      return {};
    }
    const std::string_view bytes = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return bytes;
  }
  Digest digest() { return Digest::from_bytes(bytes_of(raw(sizeof(Digest)))).value_or(Digest{}); }
  std::string_view text() { return raw(number<std::uint32_t>()); }
  std::string_view rest() { return raw(rest_.size()); }

  bool ok() const { return ok_; }
  std::size_t rest_size() const { return rest_.size(); }
  bool at_end() const { return rest_.empty(); }

 private:
  std::string_view rest_;
  bool ok_ = true;
};

}  // namespace stoker::cache
