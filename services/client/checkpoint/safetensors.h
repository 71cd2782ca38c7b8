#pragma once

#include <string>

#include "services/client/checkpoint/snapshot.h"

namespace stoker::checkpoint {

struct ExportOptions {
  std::string prefix = {};  ///< Only keys that start with this are written, without it.
  uint32_t rank = 0;        ///< The rank whose per-rank tensors are written.
};

/// What an export wrote.
struct Exported {
  uint64_t tensors = 0;
  uint64_t values_left_out = 0;  ///< The format holds nothing but tensors.
  Bytes size;
};

/// Writes a checkpoint's tensors, joined and verified, as one safetensors file that appears whole
/// or not at all. It holds 64 MiB or one tensor in memory at a time, whichever is larger.
Result<Exported> export_safetensors(Snapshot& snapshot, FileSystem& files, const Path& path,
                                    const ExportOptions& options, const Progress& progress);

}  // namespace stoker::checkpoint
