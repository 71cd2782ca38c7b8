#include "services/client/device/elf_symbol.h"

#include <cxxabi.h>
#include <elf.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>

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

/// Returns the text at `offset` in a table of strings.
std::string_view text_at(std::string_view table, uint64_t offset) {
  const std::string_view rest = offset < table.size() ? table.substr(offset) : "";
  return rest.substr(0, rest.find('\0'));
}

struct NamedSymbol {
  std::string_view name;
  Elf64_Sym entry;
};

/// Returns the first symbol for which `wanted` is true.
template <class Predicate>
std::optional<NamedSymbol> find_symbol(std::string_view file, Predicate wanted) {
  const std::string_view sections = section_headers(file);
  for (uint64_t i = 0; const auto table = entry_at<Elf64_Shdr>(sections, i); ++i) {
    if (table->sh_type != SHT_SYMTAB && table->sh_type != SHT_DYNSYM) {
      continue;
    }
    const std::string_view symbols = contents(file, table);
    const std::string_view names = contents(file, entry_at<Elf64_Shdr>(sections, table->sh_link));
    for (uint64_t j = 0; const auto entry = entry_at<Elf64_Sym>(symbols, j); ++j) {
      if (const NamedSymbol symbol{text_at(names, entry->st_name), *entry}; wanted(symbol)) {
        return symbol;
      }
    }
  }
  return std::nullopt;
}

/// Returns the name of the function that a symbol stands for, without its parameters.
std::string function_name(std::string_view symbol) {
  const std::string mangled(symbol);
  const std::unique_ptr<char, decltype(&std::free)> plain(
      symbol.starts_with("_Z") ? abi::__cxa_demangle(mangled.c_str(), nullptr, nullptr, nullptr)
                               : nullptr,
      &std::free);
  const std::string_view text = plain ? plain.get() : symbol;
  return std::string(text.substr(0, text.find('(')));
}

}  // namespace

std::optional<std::string_view> read_elf_symbol(std::string_view file, std::string_view name) {
  const auto symbol = find_symbol(file, [&](const NamedSymbol& each) { return each.name == name; });
  const auto home =
      symbol ? entry_at<Elf64_Shdr>(section_headers(file), symbol->entry.st_shndx) : std::nullopt;
  if (!symbol || !home) {
    return std::nullopt;
  }
  return slice(contents(file, home), symbol->entry.st_value - home->sh_addr, symbol->entry.st_size);
}

std::optional<std::string_view> find_elf_function(std::string_view file, std::string_view name) {
  const auto symbol = find_symbol(file, [&](const NamedSymbol& each) {
    return ELF64_ST_TYPE(each.entry.st_info) == STT_FUNC && function_name(each.name) == name;
  });
  return symbol ? std::optional(symbol->name) : std::nullopt;
}

bool has_line_table(std::string_view file) {
  const std::string_view sections = section_headers(file);
  const uint64_t index = entry_at<Elf64_Ehdr>(file, 0).value_or(Elf64_Ehdr{}).e_shstrndx;
  const std::string_view names = contents(file, entry_at<Elf64_Shdr>(sections, index));
  for (uint64_t i = 0; const auto section = entry_at<Elf64_Shdr>(sections, i); ++i) {
    if (text_at(names, section->sh_name) == ".debug_line") {
      return true;
    }
  }
  return false;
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
