#include "checkpoint_stager/save/part_stream.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "common/parallel.h"
#include "services/contracts/checkpoint/stream_buffer.h"

namespace stoker::checkpoint {
namespace {

constexpr Bytes kMaxIndexSize = gibibytes(1);

}  // namespace

Result<std::shared_ptr<PartStream>> PartStream::open(Fd socket, Fd buffer, Bytes size,
                                                     Duration timeout, IndexWatcher on_index) {
  std::shared_ptr<PartStream> stream(new PartStream);
  STOKER_ASSIGN(stream->buffer_,
                SharedMemory::map(std::move(buffer), SharedMemory::Access::kReadWrite));
  if (stream->buffer_.size() != stream_buffer::kSize) {
    return fail(Code::kInvalidArgument, "a save's buffer must hold {}", stream_buffer::kSize);
  }
  stream->socket_ = std::move(socket);
  stream->size_ = size;
  stream->timeout_ = timeout;
  stream->on_index_ = std::move(on_index);
  return stream;
}

Status PartStream::receive(std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t count = ::recv(socket_.get(), into.data(), into.size(), MSG_DONTWAIT);
    if (count > 0) {
      into = into.subspan(count);
    } else if (count == 0 || (errno != EAGAIN && errno != EINTR)) {
      return fail(Code::kCancelled, "the trainer stopped before it had sent all of it");
    } else if (!wait_readable(socket_.get(), Deadline::after(timeout_))) {
      return fail(Code::kTimeout, "the trainer sent nothing for {}", stoker::to_string(timeout_));
    }
  }
  return {};
}

// The socket always has room, since at most one message for each cell is ever unread.
void PartStream::send(uint8_t message) const {
  ::send(socket_.get(), &message, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

Result<PartStream::Piece> PartStream::next_piece() {
  const std::scoped_lock lock(receiving_);
  Piece piece{.offset = next_offset_};
  // A failure is remembered, so that the threads that wait their turn do not each time out too.
  if (received_) {
    received_ = receive(std::as_writable_bytes(std::span(&piece.cell, 1)));
  }
  STOKER_TRY(received_);
  if (piece.cell >= stream_buffer::kCells) {
    return fail(Code::kInvalidArgument, "a save's buffer has no cell {}", piece.cell);
  }
  next_offset_ += stream_buffer::kCellSize;
  return piece;
}

ByteView PartStream::cell_of(const Piece& piece) const {
  return buffer_.bytes().subspan(piece.cell * stream_buffer::kCellSize, stream_buffer::kCellSize);
}

Status PartStream::drain(unsigned threads, const PieceWriter& write) {
  const uint64_t pieces = (size_.count + stream_buffer::kCellSize - 1) / stream_buffer::kCellSize;
  return run_parallel(pieces, threads, [&](size_t /*index*/, unsigned /*thread*/) -> Status {
    STOKER_ASSIGN(const Piece piece, next_piece());
    Status written = write(piece.offset, cell_of(piece));
    // The cell goes back after a failure too, since other threads may be waiting for more pieces.
    send(piece.cell);
    return written;
  });
}

Status PartStream::read(std::span<std::byte> into) {
  while (!into.empty()) {
    if (unread_.empty()) {
      STOKER_ASSIGN(current_, next_piece());
      unread_ = cell_of(current_);
    }
    const size_t count = std::min(into.size(), unread_.size());
    std::copy_n(unread_.data(), count, into.data());
    into = into.subspan(count);
    unread_ = unread_.subspan(count);
    if (unread_.empty()) {
      send(current_.cell);
    }
  }
  return {};
}

Result<std::string> PartStream::read_index() {
  uint64_t size = 0;
  STOKER_TRY(receive(std::as_writable_bytes(std::span(&size, 1))));
  if (size > kMaxIndexSize.count) {
    return fail(Code::kInvalidArgument, "an index may be {} at most", kMaxIndexSize);
  }
  std::string index(size, '\0');
  STOKER_TRY(receive(std::as_writable_bytes(std::span(index))));
  on_index_(index);
  return index;
}

Status PartStream::check_connected() const {
  pollfd end{socket_.get(), POLLRDHUP, 0};
  return ::poll(&end, 1, 0) > 0
             ? fail(Code::kCancelled, "the trainer stopped before it was written")
             : Status();
}

void PartStream::acknowledge() const { send(stream_buffer::kDurable); }

void PartStream::hang_up() const { ::shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace stoker::checkpoint
