#include "services/client/checkpoint/cell_writer.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "common/interrupt.h"
#include "services/contracts/checkpoint/crc32.h"
#include "services/contracts/checkpoint/stream_buffer.h"

namespace stoker::checkpoint {
namespace {

/// Waits until the socket is ready or closed. Only an interruption fails it.
Status await_socket(int socket, short events) {
  pollfd wanted{socket, events, 0};
  while (::poll(&wanted, 1, Deadline::after(kInterruptPeriod).poll_timeout()) <= 0) {
    STOKER_TRY(check_interrupt());
  }
  return {};
}

}  // namespace

CellWriter::CellWriter(int socket, std::span<std::byte> buffer) : socket_(socket), buffer_(buffer) {
  for (uint8_t cell = stream_buffer::kCells; cell-- > 0;) {
    free_cells_.push_back(cell);
  }
}

uint32_t CellWriter::append(ByteView bytes, uint32_t crc) {
  while (!bytes.empty() && (!room_.empty() || take_cell())) {
    const size_t count = std::min(bytes.size(), room_.size());
    std::copy_n(bytes.data(), count, room_.data());
    crc = crc32(room_.first(count), crc);
    bytes = bytes.subspan(count);
    room_ = room_.subspan(count);
    if (room_.empty()) {
      send(std::as_bytes(std::span(&cell_, 1)));
    }
  }
  return crc;
}

void CellWriter::end_file() {
  if (!std::exchange(room_, {}).empty()) {
    send(std::as_bytes(std::span(&cell_, 1)));
  }
}

void CellWriter::send(ByteView bytes) {
  while (!bytes.empty() && is_open()) {
    const ssize_t sent = ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent >= 0) {
      bytes = bytes.subspan(sent);
    } else if (errno == EAGAIN || errno == EINTR) {
      status_ = await_socket(socket_, POLLOUT);
    } else {
      is_hung_up_ = true;
    }
  }
}

bool CellWriter::await_outcome() {
  is_hung_up_ = false;  // A stager that has closed its end may have answered first.
  while (is_open()) {
    receive();
  }
  return is_durable_;
}

bool CellWriter::take_cell() {
  while (free_cells_.empty() && is_open()) {
    receive();
  }
  if (!is_open()) {
    return false;
  }
  cell_ = free_cells_.back();
  free_cells_.pop_back();
  room_ = buffer_.subspan(cell_ * stream_buffer::kCellSize, stream_buffer::kCellSize);
  return true;
}

void CellWriter::receive() {
  status_ = await_socket(socket_, POLLIN);
  uint8_t message = 0;
  if (!status_ || ::recv(socket_, &message, 1, MSG_DONTWAIT) != 1) {
    is_hung_up_ = true;
  } else if (message < stream_buffer::kCells) {
    free_cells_.push_back(message);
  } else {
    is_durable_ = message == stream_buffer::kDurable;
  }
}

}  // namespace stoker::checkpoint
