#pragma once

#include <vector>

#include "python/native/binding.h"
#include "stoker/device.h"

/// Python's values as those of stoker/device.h. Each raises `InvalidArgument` for what does not
/// fit.
namespace stoker::python {

Argument to_argument(nb::handle value, std::size_t index);
std::vector<Argument> to_arguments(const nb::args& values);
/// From the keywords grid, block, shared_bytes, timeout and stream.
LaunchOptions to_launch_options(const nb::kwargs& keywords);
/// From an integer or a sequence of them.
std::vector<std::int64_t> to_shape(nb::handle shape);
/// From a name, or a type of PyTorch or NumPy.
dlpack::DataType to_data_type(nb::handle dtype);
/// From seconds.
std::chrono::milliseconds to_timeout(nb::handle value);

}  // namespace stoker::python
