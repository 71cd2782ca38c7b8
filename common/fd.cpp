#include "common/fd.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>

namespace stoker {

void Fd::reset(int descriptor) {
  if (const int old = std::exchange(descriptor_, descriptor); old >= 0) {
    ::close(old);
  }
}

Result<Fd> duplicate(int descriptor) {
  Fd copy(::fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
  if (!copy) {
    return fail_errno("cannot duplicate a descriptor");
  }
  return copy;
}

Result<Pipe> make_pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) {
    return fail_errno("cannot make a pipe");
  }
  return Pipe{Fd(ends[0]), Fd(ends[1])};
}

bool wait_readable(int descriptor, Deadline deadline) {
  pollfd wanted{.fd = descriptor, .events = POLLIN, .revents = 0};
  return TEMP_FAILURE_RETRY(::poll(&wanted, 1, deadline.poll_timeout())) > 0;
}

Status write_all(int descriptor, ByteView bytes) {
  while (!bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(::write(descriptor, bytes.data(), bytes.size()));
    if (written < 0) {
      return fail_errno("cannot write");
    }
    bytes = bytes.subspan(static_cast<std::size_t>(written));
  }
  return {};
}

}  // namespace stoker
