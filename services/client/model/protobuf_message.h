#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "common/result.h"

namespace stoker::model {

/// A view of a message in the wire format of Protocol Buffers, whose fields are found by their
/// numbers. It borrows its bytes.
class ProtobufMessage {
 public:
  /// `Corrupt` unless the bytes are whole fields. The messages within it are not checked yet.
  static Result<ProtobufMessage> parse(std::string_view bytes);

  /// Returns each value of a repeated string, bytes or message field.
  std::vector<std::string_view> texts(uint32_t field) const;
  /// These two return the last value of a field, which is the one that counts.
  std::optional<std::string_view> text(uint32_t field) const;
  std::optional<int64_t> integer(uint32_t field) const;
  /// Parses a field that is a message. One that is absent is empty.
  Result<ProtobufMessage> message(uint32_t field) const { return parse(text(field).value_or("")); }
  Result<std::vector<ProtobufMessage>> messages(uint32_t field) const;

 private:
  std::string_view bytes_;
};

}  // namespace stoker::model
