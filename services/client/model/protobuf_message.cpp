#include "services/client/model/protobuf_message.h"

namespace stoker::model {
namespace {

enum class WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

struct WireField {
  uint64_t number = 0;
  WireType type = WireType::kVarint;
  /// The value of a varint, or else the size of `bytes`.
  uint64_t value = 0;
  std::string_view bytes{};
};

std::optional<uint64_t> take_varint(std::string_view& rest) {
  uint64_t value = 0;
  for (unsigned shift = 0; shift < 64 && !rest.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(rest.front());
    rest.remove_prefix(1);
    value |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) {
      return value;
    }
  }
  return std::nullopt;
}

/// Removes the first field from `rest`. Returns nothing if there is none, or it is not whole.
std::optional<WireField> take_field(std::string_view& rest) {
  const uint64_t tag = take_varint(rest).value_or(0);
  const auto type = static_cast<WireType>(tag & 7U);
  std::optional<uint64_t> value;
  if (type == WireType::kVarint || type == WireType::kDelimited) {
    value = take_varint(rest);
  } else if (type == WireType::kFixed64 || type == WireType::kFixed32) {
    value = type == WireType::kFixed64 ? 8 : 4;
  }
  const uint64_t size = type == WireType::kVarint ? 0 : value.value_or(0);
  if (tag >> 3U == 0 || !value || size > rest.size()) {
    return std::nullopt;
  }
  const WireField field{tag >> 3U, type, *value, rest.substr(0, size)};
  rest.remove_prefix(size);
  return field;
}

}  // namespace

Result<ProtobufMessage> ProtobufMessage::parse(std::string_view bytes) {
  for (std::string_view rest = bytes; !rest.empty();) {
    if (!take_field(rest)) {
      return fail(Code::kCorrupt, "it is truncated or damaged, or is not an ONNX model");
    }
  }
  ProtobufMessage message;
  message.bytes_ = bytes;
  return message;
}

std::vector<std::string_view> ProtobufMessage::texts(uint32_t field) const {
  std::vector<std::string_view> found;
  for (std::string_view rest = bytes_; const auto next = take_field(rest);) {
    if (next->number == field && next->type == WireType::kDelimited) {
      found.push_back(next->bytes);
    }
  }
  return found;
}

std::optional<std::string_view> ProtobufMessage::text(uint32_t field) const {
  const std::vector<std::string_view> found = texts(field);
  return found.empty() ? std::nullopt : std::optional(found.back());
}

std::optional<int64_t> ProtobufMessage::integer(uint32_t field) const {
  std::optional<int64_t> found;
  for (std::string_view rest = bytes_; const auto next = take_field(rest);) {
    if (next->number == field && next->type == WireType::kVarint) {
      found = static_cast<int64_t>(next->value);
    }
  }
  return found;
}

Result<std::vector<ProtobufMessage>> ProtobufMessage::messages(uint32_t field) const {
  std::vector<ProtobufMessage> found;
  for (const std::string_view bytes : texts(field)) {
    STOKER_ASSIGN(const ProtobufMessage parsed, parse(bytes));
    found.push_back(parsed);
  }
  return found;
}

}  // namespace stoker::model
