#include "services/client/compile/linker_view.h"

#include <elf.h>

#include <cstring>
#include <vector>

#include "common/text.h"
#include "services/contracts/compile/build_spec.h"

namespace stoker::compile {
namespace {

template <class T>
std::string_view raw(std::span<T> values) {
  return text_of(std::as_bytes(values));
}

Result<std::string> read_range(File& file, std::uint64_t offset, std::uint64_t size) {
  if (size > kMaxFileSize.count) {
    return fail(Code::kUnsupported, "a section is too large");
  }
  std::string bytes(size, '\0');
  STOKER_ASSIGN(const auto count, file.read_at(offset, std::as_writable_bytes(std::span(bytes))));
  if (count != size) {
    return fail(Code::kUnsupported, "it is truncated");
  }
  return bytes;
}

bool linker_reads(const Elf64_Shdr& section, std::string_view name) {
  switch (section.sh_type) {
    case SHT_DYNSYM:
    case SHT_DYNAMIC:
    case SHT_GNU_verdef:
    case SHT_GNU_verneed:
    case SHT_GNU_versym:
      return true;
    case SHT_STRTAB:
      return name != ".strtab";
    default:
      return name.starts_with(".gnu.warning") || name.ends_with(".attributes") ||
             name == ".note.gnu.property";
  }
}

/// Makes the stub of a shared library. Symbols refer to sections by number, so every section stays,
/// but those that the linker does not read are emptied.
Result<std::string> without_code(File& file, Elf64_Ehdr header) {
  if (header.e_shentsize != sizeof(Elf64_Shdr) || header.e_shstrndx >= header.e_shnum) {
    return fail(Code::kUnsupported, "it has no section headers");
  }
  std::vector<Elf64_Shdr> sections(header.e_shnum);
  STOKER_ASSIGN(const std::string table,
                read_range(file, header.e_shoff, sections.size() * sizeof(Elf64_Shdr)));
  std::memcpy(sections.data(), table.data(), table.size());
  const Elf64_Shdr& name_table = sections[header.e_shstrndx];
  STOKER_ASSIGN(const std::string names,
                read_range(file, name_table.sh_offset, name_table.sh_size));

  std::string view(sizeof header, '\0');
  for (Elf64_Shdr& section : std::span(sections).subspan(1)) {
    if (section.sh_name >= names.size()) {
      return fail(Code::kUnsupported, "it is damaged");
    }
    const std::uint64_t offset = std::exchange(section.sh_offset, view.size());
    if (linker_reads(section, &names[section.sh_name])) {
      STOKER_ASSIGN(const std::string contents, read_range(file, offset, section.sh_size));
      view += contents;
      view.resize((view.size() + 7) / 8 * 8);
      if (view.size() > kMaxFileSize.count) {
        return fail(Code::kUnsupported, "it is too large");
      }
    } else if (section.sh_type != SHT_NOBITS) {
      section.sh_type = SHT_PROGBITS;
      section.sh_flags &= SHF_ALLOC | SHF_WRITE | SHF_EXECINSTR | SHF_TLS;
      section.sh_size = section.sh_entsize = section.sh_link = section.sh_info = 0;
    }
  }
  header.e_phoff = header.e_phnum = 0;
  header.e_shoff = view.size();
  view += raw(std::span(sections));
  return view.replace(0, sizeof header, raw(std::span(&header, 1)));
}

/// Whether this is the linker script that GCC installs as libgcc_s.so.
bool is_gccs_script(std::string_view text) {
  const std::size_t end_of_comment = text.find("*/");
  return text.starts_with("/* ") && end_of_comment != std::string_view::npos &&
         trim(text.substr(end_of_comment + 2)) == "GROUP ( libgcc_s.so.1 -lgcc )";
}

}  // namespace

Result<std::string> linker_view(const LinkedFile& linked, DebugFolders& folders) {
  const Path& path = linked.path;
  STOKER_ASSIGN(const auto file,
                local_file_system().open(path, OpenMode::kRead, Caching::kBuffered));
  Elf64_Ehdr header{};
  STOKER_TRY(file->read_at(0, std::as_writable_bytes(std::span(&header, 1))));
  const std::string_view start = raw(std::span(&header, 1));
  const bool elf = start.starts_with(ELFMAG) && header.e_ident[EI_CLASS] == ELFCLASS64;
  if (start.starts_with("!<arch>\n") || (elf && header.e_type == ET_REL)) {
    auto whole = read_file(local_file_system(), path, kMaxFileSize);
    if (whole && linked.first_folder != 0) {
      folders = restore_placeholders(*whole, linked.first_folder);
    }
    return whole;
  }
  if (!elf && path.filename() == "libgcc_s.so") {
    if (auto text = read_file(local_file_system(), path, kMaxFileSize);
        text && is_gccs_script(*text)) {
      return text;
    }
  }
  if (!elf || header.e_type != ET_DYN) {
    return fail(Code::kUnsupported, "{} is not an object, an archive or a shared library", path);
  }
  auto view = without_code(*file, header);
  return view ? std::move(view) : within(path.native(), view.error());
}

}  // namespace stoker::compile
