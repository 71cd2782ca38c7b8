#include "services/client/model/npy.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/text.h"
#include "services/contracts/device/layout.h"
#include "stoker/device.h"

namespace stoker::model {
namespace {

using dlpack::TypeCode;

/// The magic string and version 1.0, which is the version that NumPy writes for any array of plain
/// numbers.
constexpr std::string_view kMagic("\x93NUMPY\x01\x00", 8);

constexpr auto kKinds = std::to_array<std::pair<char, TypeCode>>({{'b', TypeCode::kBool},
                                                                  {'i', TypeCode::kInt},
                                                                  {'u', TypeCode::kUInt},
                                                                  {'f', TypeCode::kFloat},
                                                                  {'c', TypeCode::kComplex}});

/// Returns the value of a key in the header's dictionary, without its quotes or brackets, or "?" if
/// the key is missing.
std::string_view value_of(std::string_view header, std::string_view key) {
  for (const std::string_view item : split_outside_brackets(header, ',')) {
    if (item.starts_with(key)) {
      const std::string_view value = trim(item.substr(key.size()));
      return value.size() >= 2 && (value[0] == '\'' || value[0] == '(')
                 ? value.substr(1, value.size() - 2)
                 : value;
    }
  }
  return "?";
}

Result<dlpack::DataType> parse_type(std::string_view text) {
  if (text.size() > 2 && (text[0] == '<' || text[0] == '|')) {
    const auto* const kind = std::ranges::find(kKinds, text[1], &std::pair<char, TypeCode>::first);
    const int64_t bytes = parse_integer(text.substr(2)).value_or(0);
    if (kind != kKinds.end() && bytes > 0 && bytes <= 16) {
      return dlpack::DataType{kind->second, static_cast<uint8_t>(bytes * 8), 1};
    }
  }
  return fail(Code::kInvalidArgument, "it holds \"{}\", and not little-endian numbers",
              printable(text.substr(0, 32)));
}

}  // namespace

dlpack::Tensor Array::view() {
  return {.data = data.data(),
          .ndim = static_cast<int32_t>(shape.size()),
          .dtype = dtype,
          .shape = shape.data(),
          .strides = strides.data()};
}

Result<Array> parse_npy(std::string file) {
  const std::size_t start = kMagic.size() + 2;
  if (file.size() < start || !file.starts_with(kMagic)) {
    return fail(Code::kInvalidArgument, "it is not what numpy.save writes for an array of numbers");
  }
  const std::size_t length =
      static_cast<uint8_t>(file[start - 2]) + 256U * static_cast<uint8_t>(file[start - 1]);
  std::string_view header = trim(std::string_view(file).substr(start, length));
  header = header.size() >= 2 ? header.substr(1, header.size() - 2) : "";

  Array array;
  STOKER_ASSIGN(array.dtype, parse_type(value_of(header, "'descr':")));
  for (const std::string_view size : split_outside_brackets(value_of(header, "'shape':"), ',')) {
    if (!size.empty()) {
      array.shape.push_back(parse_integer(size).value_or(-1));
    }
  }
  STOKER_ASSIGN(const auto layout, agent::Layout::of(array.dtype, array.shape));
  if (file.size() != start + length + layout.bytes) {
    return fail(Code::kCorrupt, "it has {} bytes, which is not what {} takes", file.size(),
                layout.describe());
  }
  array.strides = dense_strides(array.shape);
  if (value_of(header, "'fortran_order':") == "True") {
    array.strides = dense_strides(Strides(array.shape.rbegin(), array.shape.rend()));
    std::ranges::reverse(array.strides);
  }
  array.data = std::move(file.erase(0, start + length));
  return array;
}

Result<std::string> npy_header(dlpack::DataType dtype, std::span<const int64_t> shape) {
  const auto* const kind =
      std::ranges::find(kKinds, dtype.code, &std::pair<char, TypeCode>::second);
  if (kind == kKinds.end() || dtype.lanes != 1 || dtype.bits % 8 != 0) {
    return fail(Code::kUnsupported, "NumPy has no {}", data_type_name(dtype));
  }
  std::string text =
      fmt::format("{{'descr': '<{}{}', 'fortran_order': False, 'shape': ({}{})}}", kind->first,
                  dtype.bits / 8, fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
  text.append(63 - (kMagic.size() + 2 + text.size()) % 64, ' ').push_back('\n');
  return fmt::format("{}{}{}{}", kMagic, static_cast<char>(text.size() % 256),
                     static_cast<char>(text.size() / 256), text);
}

}  // namespace stoker::model
