#pragma once

#include <map>
#include <string>

#include "common/result.h"

/// Lets checkouts share an object that has debug information, though each needs its own paths in
/// it. The pool has the compiler write a numbered placeholder for each of the requester's folders,
/// and the client then overwrites those. Nothing in the file moves, so its offsets stay valid.
namespace stoker::compile {

/// The size of a placeholder, and so of the longest path that can take its place.
inline constexpr std::size_t kPlaceholderSize = 256;

/// The numbers of the working directory, of an inline source's folder and of the first
/// `moved_folder`.
inline constexpr std::size_t kWorkingFolder = 0;
inline constexpr std::size_t kSourceFolder = 1;
inline constexpr std::size_t kFirstMovedFolder = 2;
/// One object's folders take no more numbers than this.
inline constexpr std::size_t kFoldersOfAnObject = 1000;

/// The path that each placeholder stands for, by its number.
using DebugFolders = std::map<std::size_t, std::string>;

std::string folder_placeholder(std::size_t number);

/// Writes the folders over their placeholders in an ELF file. Any other file is left alone.
/// `Unsupported` if its debug information is compressed, which hides the placeholders.
Status fill_placeholders(std::string& file, const DebugFolders& folders);

/// Reverses `fill_placeholders` for an object that is about to be linked, so that the link is the
/// same in every checkout too. Returns the folders that it took out, numbered from `first`.
DebugFolders restore_placeholders(std::string& object, std::size_t first);

}  // namespace stoker::compile
