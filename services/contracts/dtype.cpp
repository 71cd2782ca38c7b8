#include "services/contracts/dtype.h"

#include <algorithm>
#include <array>

#include "common/result.h"
#include "common/text.h"
#include "stoker/device.h"

namespace stoker {
namespace {

using dlpack::DataType;
using enum dlpack::TypeCode;

constexpr auto kDtypes = std::to_array<Dtype>({
    {"float32", 4, DataType{kFloat, 32}, "F32", 7},
    {"bfloat16", 2, DataType{kBfloat, 16}, "BF16", 13},
    {"float16", 2, DataType{kFloat, 16}, "F16", 6},
    {"float64", 8, DataType{kFloat, 64}, "F64", 8},
    {"bool", 1, DataType{kBool, 8}, "BOOL", 12},
    {"uint8", 1, DataType{kUInt, 8}, "U8", 1},
    {"uint16", 2, DataType{kUInt, 16}, "U16", 28},
    {"uint32", 4, DataType{kUInt, 32}, "U32", 34},
    {"uint64", 8, DataType{kUInt, 64}, "U64", 35},
    {"int8", 1, DataType{kInt, 8}, "I8", 2},
    {"int16", 2, DataType{kInt, 16}, "I16", 3},
    {"int32", 4, DataType{kInt, 32}, "I32", 4},
    {"int64", 8, DataType{kInt, 64}, "I64", 5},
    {"complex32", 4, DataType{kComplex, 32}, "", 9},
    {"complex64", 8, DataType{kComplex, 64}, "C64", 10},
    {"complex128", 16, DataType{kComplex, 128}, "", 11},
    {"bcomplex32", 4},
    {"float8_e4m3fn", 1, DataType{kFloat8E4M3Fn, 8}, "F8_E4M3", 29},
    {"float8_e4m3fnuz", 1, DataType{kFloat8E4M3Fnuz, 8}, "F8_E4M3FNUZ", 31},
    {"float8_e5m2", 1, DataType{kFloat8E5M2, 8}, "F8_E5M2", 30},
    {"float8_e5m2fnuz", 1, DataType{kFloat8E5M2Fnuz, 8}, "F8_E5M2FNUZ", 32},
    {"float8_e8m0fnu", 1, DataType{kFloat8E8M0Fnu, 8}, "F8_E8M0", 33},
    {"float4_e2m1fn_x2", 1, DataType{kFloat4E2M1Fn, 4, 2}, "F4"},
    {"bits8", 1},
    {"bits16", 2},
    {"bits1x8", 1},
    {"bits2x4", 1},
    {"bits4x2", 1},
    {"uint1", 1, DataType{kUInt, 1}},
    {"uint2", 1, DataType{kUInt, 2}},
    {"uint3", 1},
    {"uint4", 1, DataType{kUInt, 4}},
    {"uint5", 1},
    {"uint6", 1},
    {"uint7", 1},
    {"int1", 1, DataType{kInt, 1}},
    {"int2", 1, DataType{kInt, 2}},
    {"int3", 1},
    {"int4", 1, DataType{kInt, 4}},
    {"int5", 1},
    {"int6", 1},
    {"int7", 1},
    {"int4_x2", 0, DataType{kInt, 4, 2}},
    {"uint4_x2", 0, DataType{kUInt, 4, 2}},
    {"float8_e3m4", 0, DataType{kFloat8E3M4, 8}},
    {"float8_e4m3", 0, DataType{kFloat8E4M3, 8}},
    {"float8_e4m3b11fnuz", 0, DataType{kFloat8E4M3B11Fnuz, 8}},
    {"float6_e2m3fn", 0, DataType{kFloat6E2M3Fn, 6}},
    {"float6_e3m2fn", 0, DataType{kFloat6E3M2Fn, 6}},
    {"float4_e2m1fn", 0, DataType{kFloat4E2M1Fn, 4}},
});

template <class Predicate>
const Dtype* find_row(Predicate matches) {
  const auto* const found = std::ranges::find_if(kDtypes, matches);
  return found != kDtypes.end() ? found : nullptr;
}

/// Names one lane of any DLPack type, including those that have no row, since an error message may
/// need to name whatever it was given.
std::string lane_name(DataType type) {
  // These codes come in any width, which follows the name. They are in the order of `TypeCode`.
  constexpr std::array kPrefixes{"int", "uint", "float", "opaque", "bfloat", "complex"};
  const auto code = static_cast<std::size_t>(type.code);
  if (code < kPrefixes.size()) {
    return kPrefixes[code] + (type.bits != 0 ? std::to_string(type.bits) : "");
  }
  const Dtype* const usual = find_row([&](const Dtype& row) {
    return row.dlpack && row.dlpack->code == type.code && row.dlpack->lanes == 1;
  });
  if (usual == nullptr) {
    return fmt::format("type{}_{}", code, type.bits);
  }
  return usual->dlpack == DataType{type.code, type.bits}
             ? std::string(usual->name)
             : fmt::format("{}{}", usual->name, type.bits);
}

}  // namespace

const Dtype* find_dtype(std::string_view name) {
  return find_row([&](const Dtype& row) { return row.name == name && row.size != 0; });
}

const Dtype* find_dtype(DataType type) {
  return find_row([&](const Dtype& row) {
    return row.dlpack == type && std::size_t{row.size} * 8 == type.element_bits();
  });
}

const Dtype* find_exported_dtype(int number) {
  return find_row([&](const Dtype& row) { return row.export_number == number && number != 0; });
}

std::string data_type_name(DataType dtype) {
  return dtype.lanes == 1 ? lane_name(dtype) : fmt::format("{}_x{}", lane_name(dtype), dtype.lanes);
}

Result<DataType> parse_data_type(std::string_view name) {
  const std::string wanted = lower_case(trim(name));
  const Dtype* const found = find_row([&](const Dtype& row) { return row.name == wanted; });
  if (found == nullptr || !found->dlpack) {
    return fail(Code::kInvalidArgument,
                "\"{}\" is not a data type; use one such as float32, bfloat16, int64 or uint4",
                printable(name));
  }
  return *found->dlpack;
}

}  // namespace stoker
