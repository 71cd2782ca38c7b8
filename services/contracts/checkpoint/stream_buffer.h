#pragma once

#include <cstdint>

#include "common/bytes.h"

/// How a save that has no slot reaches the stager. The client passes the stager a socket and a
/// small buffer of shared memory, which is divided into cells. Then:
/// 1. The client copies the next piece of its file into a free cell, and sends the cell's number as
///    one byte. Every piece but the last fills its cell.
/// 2. The stager writes the piece to storage, and sends the number back to free the cell.
/// 3. After the last piece, the client sends the size of the index and then the index on the
///    socket. An archive has no index.
namespace stoker::checkpoint::stream_buffer {

inline constexpr uint64_t kCellSize = mebibytes(2).count;
inline constexpr uint8_t kCells = 8;
inline constexpr Bytes kSize{kCellSize * kCells};
/// The stager sends this in place of a cell's number once the part is durable.
inline constexpr uint8_t kDurable = 0xff;

}  // namespace stoker::checkpoint::stream_buffer
