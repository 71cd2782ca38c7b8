#pragma once

#include <string>

#include "services/client/model/inputs.h"

/// Reads and writes NumPy's .npy files, in which `stoker model run` takes its inputs and gives its
/// outputs.
namespace stoker::model {

/// An array that owns its elements.
struct Array {
  dlpack::DataType dtype{};
  std::vector<int64_t> shape;
  Strides strides;
  std::string data;

  /// The result borrows from this array, and is valid until that changes or moves.
  dlpack::Tensor view();
};

/// Parses the contents of a .npy file of little-endian numbers. Errors call the file "it", so the
/// caller should prefix them with its name.
Result<Array> parse_npy(std::string file);
/// Returns the bytes that precede a dense array's elements in a .npy file. `Unsupported` if NumPy
/// has no such type.
Result<std::string> npy_header(dlpack::DataType dtype, std::span<const int64_t> shape);

}  // namespace stoker::model
