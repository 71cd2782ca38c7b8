#pragma once

#include <span>
#include <string>
#include <string_view>

#include "common/result.h"
#include "services/client/device/source_outline.h"

/// A *probe* is source code to append to a kernel's, for g++ or NVRTC. It makes the compiler store
/// parameter types in the binary, so that Stoker need not work them out. For each function it
/// defines a variable whose name starts with `kSignatureSymbol`, for `read_signature`. On the CPU
/// it also defines one that starts with `kEntrySymbol`, by which the back end finds the function
/// whatever its linkage.
namespace stoker::agent {

inline constexpr std::string_view kSignatureSymbol = "stoker_signature";
inline constexpr std::string_view kEntrySymbol = "stoker_kernel";

/// Returns the probe of one kernel, whose variables have no suffix. The build fails unless the name
/// is that of one function.
Result<std::string> probe_one(std::string_view kernel_name);

/// Returns a probe of many functions, so that one build serves them all. The variables of each end
/// in its index. One that is missing or overloaded is described as returning a value.
std::string probe_all(std::span<const Declaration> functions);

/// Removes the lines about the probe from a failed build's error, since the user did not write it.
/// If only the probe failed, the error says that the kernel was not found.
Error without_probe(Error error, std::string_view kernel_name);

}  // namespace stoker::agent
