#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "common/shared_memory.h"

namespace stoker::checkpoint {

/// The stager's end of a save that has no slot, whose file arrives in pieces as `stream_buffer.h`
/// describes. One thread reads it, either by `drain` or by `read`, and any thread may call
/// `hang_up`. Destroying it tells the rank that the write has ended.
class PartStream {
 public:
  /// Is shown the part's index when it arrives.
  using IndexWatcher = std::function<void(const std::string& index)>;
  using PieceWriter = std::function<Status(uint64_t offset, ByteView cell)>;

  /// Takes over the client's socket and buffer, for a file of `size`. Reading fails with `Timeout`
  /// if the rank sends nothing for `timeout`, and with `Cancelled` if it hangs up. `on_index` runs
  /// on the thread that reads.
  static Result<std::shared_ptr<PartStream>> open(Fd socket, Fd buffer, Bytes size,
                                                  Duration timeout, IndexWatcher on_index);

  [[nodiscard]] Bytes size() const { return size_; }
  /// Passes each piece of the file to `write`, on up to `threads` threads at once. `write` gets a
  /// whole cell, so it must cut the last one off at the end of the file.
  Status drain(unsigned threads, const PieceWriter& write);
  /// Fills all of `into` with the file's next bytes.
  Status read(std::span<std::byte> into);
  /// Receives the part's encoded index. Call it after the whole file has been read.
  Result<std::string> read_index();
  /// Fails with `Cancelled` if the rank has gone, or has given the save up.
  [[nodiscard]] Status check_connected() const;
  /// Tells the rank that its part is durable.
  void acknowledge() const;
  /// Ends the stream of a rank that has died, since a child that it forked may keep the other end
  /// open. What the rank had sent can still be read.
  void hang_up() const;

 private:
  struct Piece {
    uint64_t offset = 0;
    uint8_t cell = 0;
  };

  PartStream() = default;
  Status receive(std::span<std::byte> into) const;
  void send(uint8_t message) const;
  Result<Piece> next_piece();
  [[nodiscard]] ByteView cell_of(const Piece& piece) const;

  Fd socket_;
  SharedMemory buffer_;
  Bytes size_;
  Duration timeout_{};
  IndexWatcher on_index_;

  std::mutex receiving_;
  uint64_t next_offset_ = 0;
  Status received_;
  /// The piece that `read` is copying from, and what is left of it.
  Piece current_;
  ByteView unread_;
};

}  // namespace stoker::checkpoint
