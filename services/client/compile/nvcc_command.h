#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "services/client/compile/cxx_command.h"

namespace stoker::compile {

/// A parsed nvcc command line that compiles one CUDA source, and links nothing. `flags` are as nvcc
/// takes them, and `machine_flags` as its host compiler does.
struct NvccCommand : CxxCommand {
  /// The one of `flags` that says what to make, such as -c or -ptx.
  std::string phase;
  /// The value of -ccbin, or empty.
  std::string host_compiler;
  /// True if the device code depends on where the source is. Debug information names its paths, and
  /// relocatable code exports a name that is made from it.
  bool device_code_has_paths = false;
};

/// Parses the arguments that follow nvcc's name. Files of options are read from `directory`.
/// `Unsupported`, with the reason, for any option that is not known to be safe to cache.
Result<NvccCommand> parse_nvcc_command(std::span<const std::string> arguments,
                                       const std::filesystem::path& directory);

/// Splits the text of a file of options or of NVCC_APPEND_FLAGS into words. `Unsupported` if it has
/// any quoting but plain double quotes.
Result<std::vector<std::string>> split_nvcc_options(std::string_view text);

}  // namespace stoker::compile
