#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/result.h"
#include "stoker/device.h"

namespace stoker::agent {

/// Source to append to a kernel's, under g++ or NVRTC, so that the binary describes its parameters.
/// On the CPU it also defines `stoker_kernel`, the function's address, whatever its linkage.
Result<std::string> signature_probe(std::string_view kernel_name);

/// A failed build's error without the probe's part in it, which a mistake of the user's sets off.
Error without_probe(Error error, std::string_view kernel_name);

/// Reads what the probe left in a binary.
Result<std::vector<Parameter>> read_signature(std::string_view binary,
                                              std::string_view kernel_name);

/// Reads C types such as "const float*, long".
Result<std::vector<Parameter>> parse_signature(std::string_view text);

/// "const float32*", "int64", "void*".
std::string describe(const Parameter& parameter);
/// The same, joined by commas.
std::string describe_all(std::span<const Parameter> parameters);

/// Whether a pointer parameter can take a tensor of this type.
bool accepts(const Parameter& pointer, dlpack::DataType dtype);

}  // namespace stoker::agent
