#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/result.h"

namespace stoker::compile {

/// A directory to search for headers, and the option that named it.
struct IncludeDirectory {
  std::string flag;  ///< -iquote, -I, -isystem or -idirafter.
  std::string path;
};

/// An argument that the linker sees. Their order matters, so they are kept in one list.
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

/// `kByDriver` is for a `.c` file, which g++ takes for C++ and gcc does not.
enum class SourceLanguage : std::uint8_t { kCxx, kC, kByDriver };

/// A parsed GCC command line that makes one object or one shared object from at most one C or C++
/// source. Every argument that names a file is kept apart from `flags`, so that the file can be
/// found and put in the cache key.
struct CxxCommand {
  /// True for a shared object, and false for `-c`.
  bool links = true;
  std::string source;  ///< Empty for a link of objects.
  SourceLanguage language = SourceLanguage::kCxx;
  std::string output;
  /// The options that name no file, in order.
  std::vector<std::string> flags;
  std::vector<std::string> machine_flags;  ///< -march, -mtune and -mcpu, which may say "native".
  std::vector<IncludeDirectory> include_directories;
  std::vector<std::string> forced_includes;
  std::vector<std::string> library_directories;
  std::vector<LinkItem> link;
  DepfileRequest depfile;
  bool debug_info = false;
  bool compresses_debug_info = false;
};

/// Gives a command whose output is known the default name and target of its dependency file.
/// `Unsupported` if the options for that file make no sense together.
Status complete_depfile_request(CxxCommand& command);

/// Parses the arguments that follow the compiler's name. `Unsupported`, with the reason, if any
/// might have an effect that the cache key would not cover. Such a command goes to the real
/// compiler.
Result<CxxCommand> parse_cxx_command(std::span<const std::string> arguments);

/// Whether a word is named like a source, an object or a library.
bool is_named_like_input(const std::string& word);

/// Whether the command compiles nothing, and only prints something, as `--version` and `-E` do.
bool is_query(std::span<const std::string> arguments);

}  // namespace stoker::compile
