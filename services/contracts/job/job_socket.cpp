#include "services/contracts/job/job_socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>

namespace stoker::job {
namespace {

constexpr std::size_t kLargestPacket = 16384;

struct AbstractAddress {
  explicit AbstractAddress(std::string_view name)
      : size(offsetof(sockaddr_un, sun_path) + 1 +
             name.copy(address.sun_path + 1, sizeof address.sun_path - 1)) {}

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  socklen_t size;
};

struct OneDescriptor {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

}  // namespace

Result<Fd> listen_for_job(std::string_view name) {
  Fd socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const AbstractAddress address(name);
  if (!socket || ::bind(socket.get(), address.get(), address.size) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    return fail_errno("cannot listen for the job's processes");
  }
  return socket;
}

Result<Fd> connect_to_job(std::string_view name) {
  Fd socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  const AbstractAddress address(name);
  if (!socket || ::connect(socket.get(), address.get(), address.size) != 0) {
    return fail_errno("cannot reach `stoker run`");
  }
  return socket;
}

Result<std::pair<Fd, Fd>> make_packet_pair() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return fail_errno("cannot make a socket");
  }
  return std::pair(Fd(ends[0]), Fd(ends[1]));
}

bool send_packet(int socket, std::string_view words, int descriptor) {
  iovec body{const_cast<char*>(words.data()), words.size()};
  msghdr header{.msg_iov = &body, .msg_iovlen = 1};
  OneDescriptor control;
  if (descriptor >= 0) {
    header.msg_control = control.bytes.data();
    header.msg_controllen = control.bytes.size();
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof descriptor);
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  }
  return ::sendmsg(socket, &header, MSG_NOSIGNAL | MSG_DONTWAIT) >= 0;
}

Result<std::optional<JobPacket>> receive_packet(int socket) {
  std::array<char, kLargestPacket> buffer{};
  iovec body{buffer.data(), buffer.size()};
  OneDescriptor control;
  msghdr header{.msg_iov = &body,
                .msg_iovlen = 1,
                .msg_control = control.bytes.data(),
                .msg_controllen = CMSG_LEN(sizeof(int))};
  ssize_t size = ::recvmsg(socket, &header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
  // A peer that died with packets unread causes this error once, ahead of what it had sent.
  if (size < 0 && errno == ECONNRESET) {
    size = ::recvmsg(socket, &header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
  }
  if (size < 0 && errno == EAGAIN) {
    return std::optional<JobPacket>();
  }
  if (size <= 0) {
    return fail(Code::kUnavailable, "the process has hung up");
  }
  const std::string_view words(buffer.data(), size);
  const std::size_t space = std::min(words.find(' '), words.size());
  JobPacket packet{.word = std::string(words.substr(0, space)),
                   .text = std::string(words.substr(std::min(space + 1, words.size())))};
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&header);
      rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    packet.descriptor.reset(descriptor);
  }
  return std::optional(std::move(packet));
}

}  // namespace stoker::job
