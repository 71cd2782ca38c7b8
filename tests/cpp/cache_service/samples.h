#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/files/file_system.h"

namespace stoker::cache {

/// Bytes that do not compress, the same for the same seed.
std::string noise(std::uint64_t seed, std::size_t size);

/// The files under `directory` whose names end in `suffix`, sorted.
std::vector<Path> files_in(const Path& directory, std::string_view suffix = "");
Bytes size_of_files(const Path& directory);

std::string contents_of(const Path& file);
/// In place, so that a process that has the file open sees the change.
void overwrite(const Path& file, std::string_view contents);
void flip_byte(const Path& file, std::size_t offset);

}  // namespace stoker::cache
