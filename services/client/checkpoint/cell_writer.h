#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "common/bytes.h"
#include "common/result.h"

namespace stoker::checkpoint {

/// Passes a file's bytes to the stager through the cells of a shared buffer, as `stream_buffer.h`
/// describes. After the first trouble, and once the stager has given its last answer, its methods
/// do nothing more, so a caller need only check `status` at the end. Not thread-safe.
class CellWriter {
 public:
  /// The caller keeps the socket and the buffer, which must outlive the writer.
  CellWriter(int socket, std::span<std::byte> buffer);

  /// Whether more bytes would still reach the stager.
  [[nodiscard]] bool is_open() const { return status_ && !is_durable_ && !is_hung_up_; }
  /// An error if a wait was interrupted or the caller gave up. A stager that hangs up is no error.
  [[nodiscard]] const Status& status() const { return status_; }
  void give_up(Error why) { status_ = std::move(why); }

  /// Adds bytes to the file, and returns their CRC-32, continued from `crc`. That is taken of the
  /// copy, so it fits even if another thread is changing the source.
  uint32_t append(ByteView bytes, uint32_t crc);
  /// Hands over the last cell, if it is partly filled.
  void end_file();
  /// Sends bytes on the socket itself, as the index that follows the file is sent.
  void send(ByteView bytes);
  /// Waits for the stager's last answer, and returns whether the part is durable.
  bool await_outcome();

 private:
  bool take_cell();
  void receive();

  const int socket_;
  const std::span<std::byte> buffer_;
  std::vector<uint8_t> free_cells_;
  /// The cell that is being filled, and the part of it that is still empty.
  uint8_t cell_ = 0;
  std::span<std::byte> room_;
  Status status_;
  bool is_hung_up_ = false;
  bool is_durable_ = false;
};

}  // namespace stoker::checkpoint
