#include "services/client/checkpoint/part_sender.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "services/contracts/checkpoint/crc32.h"
#include "services/contracts/checkpoint/nans.h"
#include "services/contracts/checkpoint/stream_buffer.h"
#include "services/rpc/await.h"

namespace stoker::checkpoint {
namespace {

/// This much is copied at a time, and then checksummed while it is still in the processor's cache.
constexpr size_t kChunkSize = kibibytes(32).count;

/// Waits until the socket is ready or closed. Only an interruption fails it.
Status await_socket(int socket, short events) {
  pollfd wanted{socket, events, 0};
  while (::poll(&wanted, 1, Deadline::after(rpc::kInterruptPeriod).poll_timeout()) <= 0) {
    STOKER_TRY(rpc::check_interrupt());
  }
  return {};
}

/// Passes bytes to the stager through the cells of the buffer. After the first trouble, and once
/// the stager has given its last answer, it does nothing more.
class CellWriter {
 public:
  CellWriter(int socket, std::span<std::byte> buffer) : socket_(socket), buffer_(buffer) {
    for (uint8_t cell = stream_buffer::kCells; cell-- > 0;) {
      free_cells_.push_back(cell);
    }
  }

  [[nodiscard]] bool is_open() const { return status && !is_durable_ && !is_hung_up_; }

  /// Returns the CRC-32 of `bytes`, continued from `crc`. It is taken of the copy, so it fits even
  /// if another thread is changing the source.
  uint32_t append(ByteView bytes, uint32_t crc) {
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

  /// Hands over the last cell, if it is partly filled.
  void end_file() {
    if (!std::exchange(room_, {}).empty()) {
      send(std::as_bytes(std::span(&cell_, 1)));
    }
  }

  void send(ByteView bytes) {
    while (!bytes.empty() && is_open()) {
      const ssize_t sent = ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
      if (sent >= 0) {
        bytes = bytes.subspan(sent);
      } else if (errno == EAGAIN || errno == EINTR) {
        status = await_socket(socket_, POLLOUT);
      } else {
        is_hung_up_ = true;
      }
    }
  }

  /// Waits for the stager's last answer, and returns whether the part is durable.
  bool await_outcome() {
    is_hung_up_ = false;  // A stager that has closed its end may have answered first.
    while (is_open()) {
      receive();
    }
    return is_durable_;
  }

  Status status;

 private:
  bool take_cell() {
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

  void receive() {
    status = await_socket(socket_, POLLIN);
    uint8_t message = 0;
    if (!status || ::recv(socket_, &message, 1, MSG_DONTWAIT) != 1) {
      is_hung_up_ = true;
    } else if (message < stream_buffer::kCells) {
      free_cells_.push_back(message);
    } else {
      is_durable_ = message == stream_buffer::kDurable;
    }
  }

  const int socket_;
  const std::span<std::byte> buffer_;
  std::vector<uint8_t> free_cells_;
  /// The cell that is being filled, and the part of it that is still empty.
  uint8_t cell_ = 0;
  std::span<std::byte> room_;
  bool is_hung_up_ = false;
  bool is_durable_ = false;
};

/// Turns a walk of the plan into the bytes of the file, and notes their checksum and their NaNs.
class Sender final : public ImageSink {
 public:
  Sender(CellWriter& out, const Plan& plan, const TensorSource& tensors,
         std::span<const std::string> tail)
      : out_(out), items_(plan.items()), tensors_(tensors), tail_(tail) {}

  uint32_t file_crc = 0;
  std::vector<size_t> items_with_nans;

 private:
  void on_framing(uint64_t /*offset*/, std::string_view bytes) override {
    file_crc = out_.append(bytes_of(bytes), file_crc);
  }

  // `Plan::walk` passes the tensors in order, leaving out aliases, and then the values and the
  // structure. So the position in that order says whose payload this is.
  uint32_t on_payload(uint64_t /*offset*/, uint64_t size) override {
    while (item_ < items_.size() && (!items_[item_].is_tensor() || items_[item_].alias_of)) {
      tensor_ += items_[item_++].is_tensor() ? 1 : 0;
    }
    uint32_t crc = 0;
    if (item_ < items_.size()) {
      crc = send_tensor(size);
      ++item_;
      ++tensor_;
    } else {
      crc = out_.append(bytes_of(tail_.front()), 0);
      tail_ = tail_.subspan(1);
    }
    file_crc = crc32_join(file_crc, crc, size);
    return crc;
  }

  uint32_t send_tensor(uint64_t size) {
    const Item& item = items_[item_];
    uint32_t crc = 0;
    bool found_nan = false;
    ByteView rest;
    for (uint64_t done = 0; done < size && out_.is_open();) {
      if (rest.empty()) {
        const Result<ByteView> more = tensors_(tensor_, done);
        if (!more || more->empty() || more->size() > size - done) {
          out_.status = more ? fail(Code::kInvalidArgument, "'{}' has changed its size", item.key)
                             : more.error();
          break;
        }
        rest = *more;
      }
      const ByteView chunk = rest.first(std::min(rest.size(), kChunkSize));
      crc = out_.append(chunk, crc);
      found_nan = found_nan || has_nan(*item.dtype, chunk);
      rest = rest.subspan(chunk.size());
      done += chunk.size();
    }
    if (found_nan) {
      items_with_nans.push_back(item_);
    }
    return crc;
  }

  CellWriter& out_;
  const std::vector<Item>& items_;
  const TensorSource& tensors_;
  std::span<const std::string> tail_;
  size_t item_ = 0;
  size_t tensor_ = 0;
};

}  // namespace

Result<bool> send_part(int socket, std::span<std::byte> buffer, const Submission& save,
                       const SaveInfo& name, uint32_t rank, const TensorSource& tensors,
                       std::span<const std::string> tail) {
  const Plan& plan = *save.plan;
  CellWriter out(socket, buffer);
  Sender sender(out, plan, tensors, tail);
  Layout layout = plan.walk(save.sizes, sender);
  out.end_file();
  if (plan.container() == Container::kRecords) {
    mark_nans(plan.items(), sender.items_with_nans, layout);
    const std::string index = encode_index(name, rank, plan.items(), layout, sender.file_crc);
    const uint64_t size = index.size();
    out.send(std::as_bytes(std::span(&size, 1)));
    out.send(bytes_of(index));
  }
  STOKER_TRY(out.status);
  // The stager has it all now, so an interruption only ends the wait.
  return out.await_outcome();
}

}  // namespace stoker::checkpoint
