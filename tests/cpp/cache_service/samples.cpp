#include "tests/cpp/cache_service/samples.h"

#include <algorithm>
#include <cstring>

#include "tests/cpp/support/expect.h"

namespace stoker::cache {

using testing::must;

std::string noise(std::uint64_t seed, std::size_t size) {
  std::string bytes(size + sizeof seed, '\0');
  char* const data = bytes.data();
  std::uint64_t state = seed * 0x9e3779b97f4a7c15ULL + 1;
  for (std::size_t at = 0; at < size; at += sizeof state) {
    state ^= state << 13U;
    state ^= state >> 7U;
    state ^= state << 17U;
    std::memcpy(data + at, &state, sizeof state);
  }
  bytes.resize(size);
  return bytes;
}

std::vector<Path> files_in(const Path& directory, std::string_view suffix) {
  std::vector<Path> files;
  std::error_code gone;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(directory)) {
    if (entry.is_regular_file(gone) && entry.path().native().ends_with(suffix)) {
      files.push_back(entry.path());
    }
  }
  std::ranges::sort(files);
  return files;
}

Bytes size_of_files(const Path& directory) {
  Bytes total;
  for (const Path& file : files_in(directory)) {
    if (const auto info = local_file_system().info(file)) {
      total += info->size;
    }
  }
  return total;
}

std::string contents_of(const Path& file) {
  return must(read_file(local_file_system(), file, gibibytes(1)));
}

void overwrite(const Path& file, std::string_view contents) {
  const auto opened = must(local_file_system().open(file, OpenMode::kCreate, Caching::kBuffered));
  must(opened->write_at(0, bytes_of(contents)));
}

void flip_byte(const Path& file, std::size_t offset) {
  std::string contents = contents_of(file);
  contents.at(offset) ^= 0x10;
  overwrite(file, contents);
}

}  // namespace stoker::cache
