#pragma once

#include <optional>
#include <string_view>

namespace stoker::agent {

/// The initial contents of a variable in a 64-bit ELF file, such as a shared object or a cubin,
/// without loading it. Empty if the file is damaged or has no such variable.
std::optional<std::string_view> read_elf_symbol(std::string_view file, std::string_view name);

}  // namespace stoker::agent
