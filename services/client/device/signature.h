#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/result.h"
#include "stoker/device.h"

namespace stoker::agent {

/// Returns source code to append to a kernel's, for g++ or NVRTC. This *probe* makes the compiler
/// store the kernel's parameter types in the binary, so that Stoker need not parse C++. On the CPU
/// it also defines `stoker_kernel`, which holds the function's address whatever its linkage.
Result<std::string> signature_probe(std::string_view kernel_name);

/// Removes the lines about the probe from a failed build's error, since the user did not write it.
/// If only the probe failed, the error says that the kernel was not found.
Error without_probe(Error error, std::string_view kernel_name);

/// Reads the parameters that the probe stored in a binary. `InvalidArgument` if there are none, or
/// the kernel returns a value or has a parameter that cannot be passed.
Result<std::vector<Parameter>> read_signature(std::string_view binary,
                                              std::string_view kernel_name);

/// Parses a list of C types, such as "const float*, long".
Result<std::vector<Parameter>> parse_signature(std::string_view text);

/// Formats a parameter, as in "const float32*", "int64" or "void*".
std::string describe(const Parameter& parameter);
/// Formats the parameters, separated by commas.
std::string describe_all(std::span<const Parameter> parameters);

/// Whether a pointer parameter can take a tensor of this type.
bool accepts(const Parameter& pointer, dlpack::DataType dtype);

}  // namespace stoker::agent
