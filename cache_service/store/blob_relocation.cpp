#include "cache_service/store/blob_relocation.h"

#include <algorithm>

namespace stoker::cache {

bool has_too_many_small_files(std::span<const BlobFile> files) {
  const auto small = [](const BlobFile& file) { return file.live + file.garbage < kibibytes(256); };
  return std::ranges::count_if(files, small) > 256;
}

std::size_t files_to_relocate(std::span<const BlobFile> files) {
  if (has_too_many_small_files(files)) {
    return files.size();
  }
  Bytes live;
  Bytes garbage;
  for (const BlobFile& file : files) {
    live += file.live;
    garbage += file.garbage;
  }
  std::size_t count = 0;
  while (garbage.count > live.count / 16) {
    garbage -= files[count++].garbage;
  }
  return count;
}

std::size_t relocation_step(std::span<const BlobFile> files, std::uint64_t last, Bytes wanted,
                            Bytes room) {
  Bytes moved;
  std::size_t count = 0;
  while (count < files.size() && files[count].number <= last && moved < wanted &&
         moved + files[count].live <= room) {
    moved += files[count++].live;
  }
  return count;
}

}  // namespace stoker::cache
