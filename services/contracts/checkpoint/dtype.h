#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "stoker/dlpack.h"

namespace stoker::checkpoint {

/// An element type that a checkpoint can hold. There is one static instance of each, so they
/// compare by address.
struct Dtype {
  std::string_view name;  ///< PyTorch's, without "torch.".
  uint32_t size = 1;      ///< Bytes an element.
  std::string_view safetensors_name = {};
  std::optional<dlpack::DataType> dlpack = {};
};

/// Null if there is no such type.
const Dtype* find_dtype(std::string_view name);
const Dtype* find_dtype(dlpack::DataType type);

}  // namespace stoker::checkpoint
