#include "services/client/checkpoint/part_sender.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "services/contracts/checkpoint/crc32.h"
#include "services/contracts/checkpoint/nans.h"
#include "services/rpc/await.h"

namespace stoker::checkpoint {
namespace {

constexpr size_t kBufferSize = kibibytes(256).count;

/// Waits until the socket is ready or closed. Only an interruption fails it.
Status await_socket(int socket, short events) {
  pollfd wanted{socket, events, 0};
  while (::poll(&wanted, 1, Deadline::after(rpc::kInterruptPeriod).poll_timeout()) <= 0) {
    STOKER_TRY(rpc::check_interrupt());
  }
  return {};
}

/// Takes a walk of the plan to the socket. After the first trouble it does nothing more.
class Sender final : public ImageSink {
 public:
  Sender(int socket, const Plan& plan, const TensorSource& tensors,
         std::span<const std::string> tail)
      : socket_(socket), items_(plan.items()), tensors_(tensors), tail_(tail) {}

  void append(std::string_view bytes) {
    buffer_ += bytes;
    if (buffer_.size() >= kBufferSize) {
      flush();
    }
  }

  void flush() {
    for (std::string_view rest = buffer_; !rest.empty() && goes_on();) {
      const ssize_t sent = ::send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
      if (sent >= 0) {
        rest.remove_prefix(sent);
      } else if (errno == EAGAIN || errno == EINTR) {
        status = await_socket(socket_, POLLOUT);
      } else {
        is_hung_up_ = true;
      }
    }
    buffer_.clear();
  }

  Status status;
  uint32_t file_crc = 0;
  std::vector<size_t> items_with_nans;

 private:
  [[nodiscard]] bool goes_on() const { return status && !is_hung_up_; }

  void on_framing(uint64_t /*offset*/, std::string_view bytes) override {
    file_crc = crc32(bytes, file_crc);
    append(bytes);
  }

  // A walk passes the tensors in order, but for aliases, and then the tail.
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
      crc = crc32(tail_.front());
      append(tail_.front());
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
    for (uint64_t done = 0; done < size && goes_on();) {
      if (rest.empty()) {
        const Result<ByteView> more = tensors_(tensor_, done);
        if (!more || more->empty() || more->size() > size - done) {
          status = more ? fail(Code::kInvalidArgument, "'{}' has changed its size", item.key)
                        : more.error();
          break;
        }
        rest = *more;
      }
      // The checksum is of the copy, so it fits even if another thread is changing the source.
      const size_t count = std::min(rest.size(), kBufferSize);
      buffer_ += text_of(rest.first(count));
      const ByteView copy = bytes_of(buffer_).last(count);
      crc = crc32(copy, crc);
      found_nan = found_nan || has_nan(*item.dtype, copy);
      append("");
      rest = rest.subspan(count);
      done += count;
    }
    if (found_nan) {
      items_with_nans.push_back(item_);
    }
    return crc;
  }

  const int socket_;
  const std::vector<Item>& items_;
  const TensorSource& tensors_;
  std::span<const std::string> tail_;
  size_t item_ = 0;
  size_t tensor_ = 0;
  std::string buffer_;
  bool is_hung_up_ = false;
};

}  // namespace

Result<bool> send_part(int socket, const Submission& save, const SaveInfo& name, uint32_t rank,
                       const TensorSource& tensors, std::span<const std::string> tail) {
  const Plan& plan = *save.plan;
  Sender sender(socket, plan, tensors, tail);
  Layout layout = plan.walk(save.sizes, sender);
  if (plan.container() == Container::kRecords) {
    mark_nans(plan.items(), sender.items_with_nans, layout);
    const std::string index = encode_index(name, rank, plan.items(), layout, sender.file_crc);
    const uint64_t size = index.size();
    sender.append(text_of(std::as_bytes(std::span(&size, 1))));
    sender.append(index);
  }
  sender.flush();
  STOKER_TRY(sender.status);
  // The stager has it all now, so an interruption only ends the wait.
  char answer = 0;
  return await_socket(socket, POLLIN) && ::recv(socket, &answer, 1, 0) == 1;
}

}  // namespace stoker::checkpoint
