#pragma once

#include <map>
#include <string>

namespace stoker::compile {

/// Returns stand-ins for the standard headers, which NVRTC lacks, as their texts by their names.
/// NVRTC has the functions that device code can call built in, so these add only types and macros.
/// Headers that only host code can use are empty.
std::map<std::string, std::string> nvrtc_standard_headers();

}  // namespace stoker::compile
