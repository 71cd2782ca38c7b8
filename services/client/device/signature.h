#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/result.h"
#include "stoker/device.h"

namespace stoker::agent {

/// Reads the parameters that a probe stored in a binary, in the variable with that `suffix`.
/// `InvalidArgument` if there are none, or the kernel returns a value or has a parameter that
/// cannot be passed.
Result<std::vector<Parameter>> read_signature(std::string_view binary, std::string_view kernel_name,
                                              std::string_view suffix = {});

/// Parses a list of C types, such as "const float*, long".
Result<std::vector<Parameter>> parse_signature(std::string_view text);

/// Returns the bytes that a parameter takes in a call.
std::size_t size_of(const Parameter& parameter);

/// Formats a parameter, as in "const float32*", "int64" or "void*".
std::string describe(const Parameter& parameter);
/// Formats the parameters, separated by commas.
std::string describe_all(std::span<const Parameter> parameters);

/// Whether a pointer parameter can take a tensor of this type.
bool accepts(const Parameter& pointer, dlpack::DataType dtype);

}  // namespace stoker::agent
