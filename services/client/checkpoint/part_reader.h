#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "common/files/file_system.h"
#include "services/client/checkpoint/copy.h"

namespace stoker::checkpoint {

/// A run of bytes in a part's data file, and the destinations that want some of them.
struct Extent {
  uint64_t offset = 0;
  uint64_t size = 0;
  std::vector<Scatter> destinations = {};
  uint32_t crc = 0;  ///< Set by a successful read, for the caller to check.
};

/// Is given the size of each batch of bytes that has been read, on the thread that asked for the
/// read. It may be empty.
using Progress = std::function<void(Bytes)>;

class PeerPart;

/// These read `extents`, which must be in order of offset, from a slot, from the peer or from a
/// file. They use several threads. Each byte is checksummed and scattered while it is in the
/// processor's cache, and the buffers do not grow with the extents' sizes.
Status read_extents(ByteView image, std::span<Extent> extents, const Progress& progress);
Status read_extents(const PeerPart& part, std::span<Extent> extents, const Progress& progress);
Status read_extents(File& file, const Path& path, std::span<Extent> extents,
                    const Progress& progress);

}  // namespace stoker::checkpoint
