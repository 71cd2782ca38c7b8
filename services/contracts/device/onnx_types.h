#pragma once

#include <array>

#include "stoker/dlpack.h"

namespace stoker::agent {

/// ONNX's element types, by their numbers in its files and in ONNX Runtime's API. A type that
/// Stoker cannot pass, such as a string, has 0 bits.
inline constexpr auto kOnnxTypes = [] {
  using enum dlpack::TypeCode;
  return std::to_array<dlpack::DataType>(
      {{.bits = 0},         {kFloat, 32},       {kUInt, 8},           {kInt, 8},
       {kUInt, 16},         {kInt, 16},         {kInt, 32},           {kInt, 64},
       {.bits = 0},         {kBool, 8},         {kFloat, 16},         {kFloat, 64},
       {kUInt, 32},         {kUInt, 64},        {kComplex, 64},       {kComplex, 128},
       {kBfloat, 16},       {kFloat8E4M3Fn, 8}, {kFloat8E4M3Fnuz, 8}, {kFloat8E5M2, 8},
       {kFloat8E5M2Fnuz, 8}});
}();

}  // namespace stoker::agent
