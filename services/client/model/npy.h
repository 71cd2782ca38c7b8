#pragma once

#include <string>

#include "services/client/model/inputs.h"

/// NumPy's .npy files, in which `stoker model run` takes and gives tensors.
namespace stoker::model {

struct Array {
  dlpack::DataType dtype{};
  std::vector<int64_t> shape;
  Strides strides;
  std::string data;

  /// Valid while this is unchanged.
  dlpack::Tensor view();
};

/// Errors speak of the file as "it".
Result<Array> parse_npy(std::string file);
/// What comes before the elements of a dense array. `Unsupported` if NumPy has no such type.
Result<std::string> npy_header(dlpack::DataType dtype, std::span<const int64_t> shape);

}  // namespace stoker::model
