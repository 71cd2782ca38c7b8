#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/result.h"

namespace stoker::compile {

struct IncludeDirectory {
  std::string flag;  ///< -iquote, -I, -isystem or -idirafter.
  std::string path;
};

/// One word of the link, whose order matters.
struct LinkItem {
  enum class Kind : std::uint8_t { kSource, kFile, kLibrary, kFlag };
  Kind kind;
  std::string text;
};

/// What -MD and its relatives ask for.
struct DepfileRequest {
  bool wanted = false;
  bool system_headers = false;
  bool phony_targets = false;
  std::string path;
  std::vector<std::string> targets;  ///< Quoted for make.
};

/// A GCC command line that makes one object or one shared object from at most one C++ source,
/// with every word that names a file set apart from those that do not.
struct CxxCommand {
  bool links = true;
  std::string source;  ///< Empty for a link of objects.
  std::string output;
  std::vector<std::string> flags;
  std::vector<std::string> machine_flags;  ///< -march, -mtune and -mcpu, which may say "native".
  std::vector<IncludeDirectory> include_directories;
  std::vector<std::string> forced_includes;
  std::vector<std::string> library_directories;
  std::vector<LinkItem> link;
  DepfileRequest depfile;
  /// Asks for more debugging information than line tables, so a debugger will want real paths.
  bool full_debug_info = false;
};

/// `Unsupported`, with the reason, for a command whose effects are not all understood.
Result<CxxCommand> parse_cxx_command(std::span<const std::string> arguments);

/// Whether the command only asks the compiler about itself, as `--version` does.
bool is_query(std::span<const std::string> arguments);

}  // namespace stoker::compile
