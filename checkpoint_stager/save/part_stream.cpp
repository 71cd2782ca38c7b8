#include "checkpoint_stager/save/part_stream.h"

#include <sys/socket.h>

namespace stoker::checkpoint {
namespace {

constexpr Bytes kMaxIndexSize = gibibytes(1);

}  // namespace

Status PartStream::read(std::span<std::byte> into) {
  while (!into.empty()) {
    const ssize_t count = ::recv(socket_.get(), into.data(), into.size(), MSG_DONTWAIT);
    if (count > 0) {
      into = into.subspan(count);
    } else if (count == 0 || (errno != EAGAIN && errno != EINTR)) {
      return fail(Code::kCancelled, "the trainer stopped before it had sent all of it");
    } else if (!wait_readable(socket_.get(), Deadline::after(patience_))) {
      return fail(Code::kTimeout, "the trainer sent nothing for {}", to_string(patience_));
    }
  }
  return {};
}

Result<std::string> PartStream::read_index() {
  uint64_t size = 0;
  STOKER_TRY(read(std::as_writable_bytes(std::span(&size, 1))));
  if (size > kMaxIndexSize.count) {
    return fail(Code::kInvalidArgument, "an index may be {} at most", kMaxIndexSize);
  }
  std::string index(size, '\0');
  STOKER_TRY(read(std::as_writable_bytes(std::span(index))));
  on_index_(index);
  return index;
}

void PartStream::acknowledge() const { ::send(socket_.get(), "", 1, MSG_NOSIGNAL | MSG_DONTWAIT); }

void PartStream::hang_up() const { ::shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace stoker::checkpoint
