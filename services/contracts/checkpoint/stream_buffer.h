#pragma once

#include <cstdint>

#include "common/bytes.h"

/// How a save that has no slot reaches the stager. The client passes a socket and a small buffer of
/// shared memory, which is divided into cells. It cuts its file into pieces of a cell's size, and
/// for each piece in order it fills a free cell and sends that cell's number as one byte. The
/// stager sends the number back once it has written the piece. Unless the file is an archive, the
/// size of the index and then the index follow on the socket.
namespace stoker::checkpoint::stream_buffer {

inline constexpr uint64_t kCellSize = mebibytes(2).count;
inline constexpr uint8_t kCells = 8;
inline constexpr Bytes kSize{kCellSize * kCells};
/// The stager sends this in place of a cell's number once the part is durable.
inline constexpr uint8_t kDurable = 0xff;

}  // namespace stoker::checkpoint::stream_buffer
