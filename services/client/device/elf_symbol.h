#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace stoker::agent {

/// Returns the initial contents of a variable in a 64-bit ELF file, such as a shared object or a
/// cubin, without loading the file. The result points into `file`. Returns nothing if the file is
/// damaged or has no such variable.
std::optional<std::string_view> read_elf_symbol(std::string_view file, std::string_view name);

/// Returns the symbol, mangled or not, of the first function with a name such as "ops::scale". The
/// result points into `file`.
std::optional<std::string_view> find_elf_function(std::string_view file, std::string_view name);

/// Whether the file has debug information that relates its code to lines of source.
bool has_line_table(std::string_view file);

/// Makes a shared object's GNU-unique symbols weak, and returns any other file unchanged. g++ gives
/// that binding to the static variables of inline functions and templates. The loader keeps one
/// copy of such a symbol in a process, so every kernel would share those of the first one loaded.
std::string without_unique_symbols(std::string file);

}  // namespace stoker::agent
