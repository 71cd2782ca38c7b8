#include <array>

#include "common/result.h"
#include "common/text.h"
#include "stoker/device.h"

namespace stoker {
namespace {

using dlpack::TypeCode;

struct Family {
  std::string_view name;
  /// The one width that the name implies, or 0 if the width follows the name.
  uint8_t bits;
};

/// In the order of `TypeCode`.
constexpr auto kFamilies = std::to_array<Family>({{"int", 0},
                                                  {"uint", 0},
                                                  {"float", 0},
                                                  {"opaque", 0},
                                                  {"bfloat", 0},
                                                  {"complex", 0},
                                                  {"bool", 8},
                                                  {"float8_e3m4", 8},
                                                  {"float8_e4m3", 8},
                                                  {"float8_e4m3b11fnuz", 8},
                                                  {"float8_e4m3fn", 8},
                                                  {"float8_e4m3fnuz", 8},
                                                  {"float8_e5m2", 8},
                                                  {"float8_e5m2fnuz", 8},
                                                  {"float8_e8m0fnu", 8},
                                                  {"float6_e2m3fn", 6},
                                                  {"float6_e3m2fn", 6},
                                                  {"float4_e2m1fn", 4}});

const std::map<std::string, dlpack::DataType>& named_types() {
  static const auto* const types = [] {
    auto* named = new std::map<std::string, dlpack::DataType>;
    const auto add = [&](TypeCode code, std::initializer_list<uint8_t> widths) {
      for (const uint8_t bits : widths) {
        const dlpack::DataType single{code, bits, 1};
        named->emplace(data_type_name(single), single);
        if (bits == 4) {
          const dlpack::DataType pair{code, bits, 2};
          named->emplace(data_type_name(pair), pair);
        }
      }
    };
    add(TypeCode::kInt, {1, 2, 4, 8, 16, 32, 64});
    add(TypeCode::kUInt, {1, 2, 4, 8, 16, 32, 64});
    add(TypeCode::kFloat, {16, 32, 64});
    add(TypeCode::kBfloat, {16});
    add(TypeCode::kComplex, {32, 64, 128});
    for (std::size_t code = 0; code < kFamilies.size(); ++code) {
      if (kFamilies[code].bits != 0) {
        add(static_cast<TypeCode>(code), {kFamilies[code].bits});
      }
    }
    return named;
  }();
  return *types;
}

}  // namespace

std::string data_type_name(dlpack::DataType dtype) {
  const auto code = static_cast<std::size_t>(dtype.code);
  std::string name =
      code < kFamilies.size() ? std::string(kFamilies[code].name) : fmt::format("type{}_", code);
  if (code >= kFamilies.size() || kFamilies[code].bits != dtype.bits) {
    name += std::to_string(dtype.bits);
  }
  return dtype.lanes == 1 ? name : fmt::format("{}_x{}", name, dtype.lanes);
}

Result<dlpack::DataType> parse_data_type(std::string_view name) {
  if (const auto found = named_types().find(lower_case(trim(name))); found != named_types().end()) {
    return found->second;
  }
  return fail(Code::kInvalidArgument,
              "\"{}\" is not a data type; use one such as float32, bfloat16, int64 or uint4",
              printable(name));
}

}  // namespace stoker
