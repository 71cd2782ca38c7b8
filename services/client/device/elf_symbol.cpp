#include "services/client/device/elf_symbol.h"

#include <elf.h>

#include <cstddef>
#include <cstdint>

namespace stoker::agent {
namespace {

std::optional<std::string_view> slice(std::string_view bytes, uint64_t offset, uint64_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset) {
    return std::nullopt;
  }
  return bytes.substr(offset, size);
}

template <class Entry>
std::optional<Entry> entry_at(std::string_view table, uint64_t index) {
  const auto bytes = slice(table, index * sizeof(Entry), sizeof(Entry));
  if (!bytes) {
    return std::nullopt;
  }
  Entry entry{};
  bytes->copy(reinterpret_cast<char*>(&entry), sizeof entry);
  return entry;
}

std::string_view contents(std::string_view file, const std::optional<Elf64_Shdr>& section) {
  return section && section->sh_type != SHT_NOBITS
             ? slice(file, section->sh_offset, section->sh_size).value_or("")
             : "";
}

/// Returns the table of section headers, which is empty unless `file` is a 64-bit ELF file.
std::string_view section_headers(std::string_view file) {
  const auto header = entry_at<Elf64_Ehdr>(file, 0);
  if (!header || !file.starts_with(ELFMAG) || header->e_ident[EI_CLASS] != ELFCLASS64) {
    return {};
  }
  return slice(file, header->e_shoff, header->e_shnum * sizeof(Elf64_Shdr)).value_or("");
}

}  // namespace

std::optional<std::string_view> read_elf_symbol(std::string_view file, std::string_view name) {
  const std::string_view sections = section_headers(file);
  for (uint64_t i = 0; const auto table = entry_at<Elf64_Shdr>(sections, i); ++i) {
    if (table->sh_type != SHT_SYMTAB && table->sh_type != SHT_DYNSYM) {
      continue;
    }
    const std::string_view symbols = contents(file, table);
    const std::string_view names = contents(file, entry_at<Elf64_Shdr>(sections, table->sh_link));
    for (uint64_t j = 0; const auto symbol = entry_at<Elf64_Sym>(symbols, j); ++j) {
      const auto text = slice(names, symbol->st_name, name.size() + 1);
      const auto home = entry_at<Elf64_Shdr>(sections, symbol->st_shndx);
      if (text && text->starts_with(name) && text->back() == '\0' && home) {
        return slice(contents(file, home), symbol->st_value - home->sh_addr, symbol->st_size);
      }
    }
  }
  return std::nullopt;
}

std::string without_unique_symbols(std::string file) {
  const std::string_view sections = section_headers(file);
  for (uint64_t i = 0; const auto table = entry_at<Elf64_Shdr>(sections, i); ++i) {
    const std::string_view symbols = table->sh_type == SHT_DYNSYM ? contents(file, table) : "";
    for (uint64_t j = 0; const auto symbol = entry_at<Elf64_Sym>(symbols, j); ++j) {
      if (ELF64_ST_BIND(symbol->st_info) == STB_GNU_UNIQUE) {
        file[table->sh_offset + j * sizeof(Elf64_Sym) + offsetof(Elf64_Sym, st_info)] =
            static_cast<char>(ELF64_ST_INFO(STB_WEAK, ELF64_ST_TYPE(symbol->st_info)));
      }
    }
  }
  return file;
}

}  // namespace stoker::agent
