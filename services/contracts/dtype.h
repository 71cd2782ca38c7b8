#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "stoker/dlpack.h"

namespace stoker {

/// A row of the table of element types that checkpoints, kernels and models share. Rows are static,
/// so they compare by address. `data_type_name` and `parse_data_type` in stoker/device.h read the
/// same table.
struct Dtype {
  /// PyTorch's name without "torch.", or DLPack's for a type that PyTorch lacks.
  std::string_view name;
  /// The bytes that PyTorch stores for one element, or 0 if it lacks the type.
  uint32_t size = 0;
  /// Absent if DLPack lacks the type. DLPack packs the integers narrower than a byte, whereas
  /// PyTorch gives each a byte, so for those the two share only a name.
  std::optional<dlpack::DataType> dlpack = {};
  /// Empty if safetensors lacks the type.
  std::string_view safetensors_name = {};
  /// Its number in the schema of `torch.export`, which is not ATen's, or 0 if it has none.
  int export_number = 0;
};

/// These find the types that PyTorch has, which are those that a checkpoint can hold, and return
/// null for any other. A DLPack type is found only if PyTorch lays it out in the same way.
const Dtype* find_dtype(std::string_view name);
const Dtype* find_dtype(dlpack::DataType type);

/// Finds a type by its number in an exported program. Returns null if there is none.
const Dtype* find_exported_dtype(int number);

}  // namespace stoker
