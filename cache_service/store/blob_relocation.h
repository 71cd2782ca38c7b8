#pragma once

#include <cstdint>
#include <span>

#include "common/bytes.h"

/// Decides which of RocksDB's blob files to rewrite in order to free disk space. RocksDB deletes a
/// blob file only when nothing in it is live, and can move live blobs only out of the oldest files.
/// So the choice is always how many of the oldest to rewrite, and `files` is always oldest first.
namespace stoker::cache {

/// One blob file: RocksDB's number for it, and the sizes of its live and its erased blobs.
struct BlobFile {
  std::uint64_t number = 0;
  Bytes live;
  Bytes garbage;
};

/// Whether there are enough small files to be worth merging. Each restart of the daemon can leave
/// one.
bool has_too_many_small_files(std::span<const BlobFile> files);

/// Returns how many files to rewrite to bring the garbage down to a sixteenth of the live bytes. If
/// there are too many small files, that is all of them.
std::size_t files_to_relocate(std::span<const BlobFile> files);

/// Returns how many files to rewrite in the next step, going no further than the one numbered
/// `last`. A step moves about `wanted` live bytes, and never more than `room`.
std::size_t relocation_step(std::span<const BlobFile> files, std::uint64_t last, Bytes wanted,
                            Bytes room);

}  // namespace stoker::cache
