#include "services/contracts/compile/debug_folders.h"

#include <elf.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <span>
#include <vector>

namespace stoker::compile {
namespace {

/// A placeholder is a slash, padding, this label, a number and a tilde. The tilde keeps a linker
/// from storing another name as the end of this one.
constexpr std::string_view kFolderLabel = "stoker-folder-";
constexpr std::size_t kFolderDigits = 9;
constexpr char kPadding = '_';
/// How much of a placeholder comes before its label.
constexpr std::size_t kRoomForPath = kPlaceholderSize - kFolderLabel.size() - kFolderDigits - 1;

/// A section that is not loaded at run time, as none with debug information is.
struct UnloadedSection {
  std::span<char> bytes;
  std::uint64_t flags = 0;

  std::string_view text() const { return {bytes.data(), bytes.size()}; }
  /// Whether a string of a string table starts here. Those are found by their offsets, so they may
  /// end early.
  bool starts_string(std::size_t at) const {
    return (flags & SHF_STRINGS) != 0 && (at == 0 || bytes[at - 1] == '\0');
  }
  /// Returns the rest of the path whose placeholder starts here.
  std::string_view after_placeholder(std::size_t at) const {
    const std::string_view rest = text().substr(std::min(at + kPlaceholderSize, bytes.size()));
    return rest.substr(0, rest.find('\0'));
  }
};

template <class T>
bool read_struct(std::string_view file, std::uint64_t offset, T& value) {
  if (offset > file.size() || file.size() - offset < sizeof value) {
    return false;
  }
  std::memcpy(&value, file.data() + offset, sizeof value);
  return true;
}

std::vector<UnloadedSection> unloaded_sections(std::string& file) {
  Elf64_Ehdr header{};
  Elf64_Shdr section{};
  if (!file.starts_with(ELFMAG) || !read_struct(file, 0, header) ||
      header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_shoff == 0 ||
      !read_struct(file, header.e_shoff, section)) {
    return {};
  }
  // A count that is too large for the header is in the first section.
  const std::uint64_t count = header.e_shnum != 0 ? header.e_shnum : section.sh_size;
  std::vector<UnloadedSection> found;
  for (std::uint64_t i = 1;
       i < count && read_struct(file, header.e_shoff + (i * sizeof section), section); ++i) {
    if (section.sh_type == SHT_PROGBITS && (section.sh_flags & SHF_ALLOC) == 0 &&
        section.sh_offset <= file.size() && section.sh_size <= file.size() - section.sh_offset) {
      found.push_back(
          {std::span(file).subspan(section.sh_offset, section.sh_size), section.sh_flags});
    }
  }
  return found;
}

/// Returns the offsets at which a placeholder starts or once did, judging by its label.
std::vector<std::size_t> labelled_places(std::string_view text) {
  std::vector<std::size_t> places;
  for (auto at = text.find(kFolderLabel, kRoomForPath); at != std::string_view::npos;
       at = text.find(kFolderLabel, at + 1)) {
    if (text.size() - (at - kRoomForPath) >= kPlaceholderSize) {
      places.push_back(at - kRoomForPath);
    }
  }
  return places;
}

}  // namespace

std::string folder_placeholder(std::size_t number) {
  return fmt::format("/{}{}{:0{}}~", std::string(kRoomForPath - 1, kPadding), kFolderLabel, number,
                     kFolderDigits);
}

Status fill_placeholders(std::string& file, const DebugFolders& folders) {
  if (folders.empty()) {
    return {};
  }
  for (const UnloadedSection& section : unloaded_sections(file)) {
    if ((section.flags & SHF_COMPRESSED) != 0) {
      return fail(Code::kUnsupported, "its debug information is compressed");
    }
    for (const std::size_t at : labelled_places(section.text())) {
      const std::string_view placeholder = section.text().substr(at, kPlaceholderSize);
      std::size_t number = 0;
      std::from_chars(placeholder.end() - kFolderDigits - 1, placeholder.end(), number);
      const auto folder = folders.find(number);
      if (folder == folders.end() || placeholder != folder_placeholder(number)) {
        continue;
      }
      // The rest of the path is copied and not moved, since a linker may have pointed other names
      // at it. Where the string cannot end early, as in DWARF 4's line table, slashes fill the gap.
      std::string path = folder->second + std::string(section.after_placeholder(at)) + '\0';
      if (!section.starts_string(at) || path.size() > kRoomForPath) {
        path = folder->second;
        path.resize(kPlaceholderSize, '/');
      }
      std::ranges::copy(path, section.bytes.subspan(at).begin());
    }
  }
  return {};
}

DebugFolders restore_placeholders(std::string& object, std::size_t first) {
  DebugFolders folders;
  std::map<std::string, std::size_t> numbers;
  for (const UnloadedSection& section : unloaded_sections(object)) {
    for (const std::size_t at : labelled_places(section.text())) {
      const std::string_view room = section.text().substr(at, kRoomForPath);
      const std::string_view path = room.substr(0, room.find('\0'));
      const std::string_view rest = section.after_placeholder(at);
      if (!section.starts_string(at) || !path.ends_with(rest) ||
          room.find_last_not_of(kPadding) != path.size() || numbers.size() == kFoldersOfAnObject) {
        continue;
      }
      const std::string folder(path.substr(0, path.size() - rest.size()));
      const std::size_t number = numbers.try_emplace(folder, first + numbers.size()).first->second;
      folders[number] = folder;
      std::ranges::copy(folder_placeholder(number), section.bytes.subspan(at).begin());
    }
  }
  return folders;
}

}  // namespace stoker::compile
