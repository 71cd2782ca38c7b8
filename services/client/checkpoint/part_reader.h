#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "common/files/file_system.h"
#include "services/client/checkpoint/copy.h"

namespace stoker::checkpoint {

/// A run of a part's bytes, and the places that want some of them.
struct Extent {
  uint64_t offset = 0;
  uint64_t size = 0;
  std::vector<Scatter> destinations = {};
  uint32_t crc = 0;  ///< Of what was read.
};

/// Told of each batch of bytes read, on the thread that asked for the read.
using Progress = std::function<void(Bytes)>;

class PeerPart;

/// All read `extents`, which are in order of offset, on several threads. Each byte is checksummed
/// and scattered while it is in the cache; memory in use does not grow with the extents' sizes.
Status read_extents(ByteView image, std::span<Extent> extents, const Progress& progress);
Status read_extents(const PeerPart& part, std::span<Extent> extents, const Progress& progress);
Status read_extents(File& file, const Path& path, std::span<Extent> extents,
                    const Progress& progress);

}  // namespace stoker::checkpoint
