#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace stoker::agent {

/// The initial contents of a variable in a 64-bit ELF file, such as a shared object or a cubin,
/// without loading it. Empty if the file is damaged or has no such variable.
std::optional<std::string_view> read_elf_symbol(std::string_view file, std::string_view name);

/// Makes a shared object's GNU-unique symbols weak. g++ gives that binding to the statics of inline
/// functions and templates, and the loader would hand every kernel those of the first one loaded.
/// Any other file is returned as it is.
std::string without_unique_symbols(std::string file);

}  // namespace stoker::agent
