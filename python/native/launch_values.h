#pragma once

#include <vector>

#include "python/native/binding.h"
#include "stoker/device.h"

/// These functions convert Python's values to those of stoker/device.h. Each needs the GIL, and
/// raises `InvalidArgument` for a value that does not fit.
namespace stoker::python {

Argument to_argument(nb::handle value, std::size_t index);
std::vector<Argument> to_arguments(const nb::args& values);
/// Reads the keywords grid, block, shared_bytes, timeout and stream.
LaunchOptions to_launch_options(const nb::kwargs& keywords);
/// Takes an integer, or a tuple or list of them.
std::vector<std::int64_t> to_shape(nb::handle shape);
/// Takes a name such as "float32", or a type of PyTorch or NumPy.
dlpack::DataType to_data_type(nb::handle dtype);
/// Takes a number of seconds above zero.
std::chrono::milliseconds to_timeout(nb::handle value);

}  // namespace stoker::python
