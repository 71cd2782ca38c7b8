#pragma once

#include <cstdint>
#include <span>

#include "common/bytes.h"

/// Which blob files to rewrite. RocksDB frees a blob file only when nothing in it is live, and can
/// move live blobs only out of the oldest files, so the choice is always how many of the oldest.
namespace stoker::cache {

struct BlobFile {
  std::uint64_t number = 0;
  Bytes live;
  Bytes garbage;
};

/// Every restart of the daemon leaves a small file behind.
bool has_too_many_small_files(std::span<const BlobFile> files);

/// How many must be rewritten to bring garbage under a sixteenth of what is live.
std::size_t files_to_relocate(std::span<const BlobFile> files);

/// How many, up to the one numbered `last`, to rewrite at once: about `wanted` live bytes, and
/// never more than `room`.
std::size_t relocation_step(std::span<const BlobFile> files, std::uint64_t last, Bytes wanted,
                            Bytes room);

}  // namespace stoker::cache
