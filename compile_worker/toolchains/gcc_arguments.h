#pragma once

#include <string>
#include <vector>

#include "compile_worker/sandbox/workspace.h"

/// The parts of a command line that GCC, Clang and nvcc's host compiler share.
namespace stoker::compile {

/// Returns the flags that make any expansion of `macro` an error, after which the client builds for
/// itself. A source that uses `__TIMESTAMP__` or the like cannot be cached, but it can hide that
/// from the client's scan by pasting tokens. `-Werror=date-time` is not enough, because `-w`, a
/// pragma or a system header silences it.
std::vector<std::string> forbid_time_macro(std::string_view macro);

/// Returns the flags by which the output names files as the requester does, and not by their places
/// in the workspace.
std::vector<std::string> path_maps(const BuildSpec& spec, const Workspace& workspace);

std::vector<std::string> forced_includes(const BuildSpec& spec);

/// Returns the end of the command: the source and all that is linked, and the file "output".
std::vector<std::string> inputs_and_output(const BuildSpec& spec);

/// The file in which the assembler lists what it read, and the flag that asks for it.
inline constexpr const char* kAssemblerInputs = "stoker.assembler.d";
inline constexpr const char* kListAssemblerInputs = "-Wa,--MD,stoker.assembler.d";

/// Checks that a dependency file in the workspace names nothing outside it. Without a sandbox, a
/// compiler could have read a file that the cache key does not cover, as by an `.incbin` that the
/// source hid from the client's scan by joining strings.
Status check_files_read(const Workspace& workspace, const char* dependency_file);

}  // namespace stoker::compile
