#include "services/contracts/checkpoint/dtype.h"

#include <algorithm>
#include <array>

namespace stoker::checkpoint {
namespace {

using dlpack::DataType;
using enum dlpack::TypeCode;

constexpr auto kDtypes = std::to_array<Dtype>({
    {"float32", 4, "F32", DataType{kFloat, 32}},
    {"bfloat16", 2, "BF16", DataType{kBfloat, 16}},
    {"float16", 2, "F16", DataType{kFloat, 16}},
    {"float64", 8, "F64", DataType{kFloat, 64}},
    {"bool", 1, "BOOL", DataType{kBool, 8}},
    {"uint8", 1, "U8", DataType{kUInt, 8}},
    {"uint16", 2, "U16", DataType{kUInt, 16}},
    {"uint32", 4, "U32", DataType{kUInt, 32}},
    {"uint64", 8, "U64", DataType{kUInt, 64}},
    {"int8", 1, "I8", DataType{kInt, 8}},
    {"int16", 2, "I16", DataType{kInt, 16}},
    {"int32", 4, "I32", DataType{kInt, 32}},
    {"int64", 8, "I64", DataType{kInt, 64}},
    {"complex32", 4, "", DataType{kComplex, 32}},
    {"complex64", 8, "C64", DataType{kComplex, 64}},
    {"complex128", 16, "", DataType{kComplex, 128}},
    {"bcomplex32", 4},
    {"float8_e4m3fn", 1, "F8_E4M3", DataType{kFloat8E4M3Fn, 8}},
    {"float8_e4m3fnuz", 1, "F8_E4M3FNUZ", DataType{kFloat8E4M3Fnuz, 8}},
    {"float8_e5m2", 1, "F8_E5M2", DataType{kFloat8E5M2, 8}},
    {"float8_e5m2fnuz", 1, "F8_E5M2FNUZ", DataType{kFloat8E5M2Fnuz, 8}},
    {"float8_e8m0fnu", 1, "F8_E8M0", DataType{kFloat8E8M0Fnu, 8}},
    {"float4_e2m1fn_x2", 1, "F4", DataType{kFloat4E2M1Fn, 4, 2}},
    {"bits8"},
    {"bits16", 2},
    {"bits1x8"},
    {"bits2x4"},
    {"bits4x2"},
    {"uint1"},
    {"uint2"},
    {"uint3"},
    {"uint4"},
    {"uint5"},
    {"uint6"},
    {"uint7"},
    {"int1"},
    {"int2"},
    {"int3"},
    {"int4"},
    {"int5"},
    {"int6"},
    {"int7"},
});

}  // namespace

const Dtype* find_dtype(std::string_view name) {
  const auto* found = std::ranges::find(kDtypes, name, &Dtype::name);
  return found == kDtypes.end() ? nullptr : found;
}

const Dtype* find_dtype(DataType type) {
  const auto* found = std::ranges::find(kDtypes, std::optional(type), &Dtype::dlpack);
  return found == kDtypes.end() ? nullptr : found;
}

}  // namespace stoker::checkpoint
