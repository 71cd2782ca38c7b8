#include "device_agent/executor/control.h"

#include <sys/socket.h>
#include <unistd.h>

#include <cstring>

namespace stoker::agent {
namespace {

struct Packet {
  explicit Packet(void* message) : body{message, sizeof(ControlMessage)} {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec body;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

Result<ControlSockets> make_control_sockets() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return fail_errno("cannot make a socket for an executor");
  }
  return ControlSockets{Fd(ends[0]), Fd(ends[1])};
}

bool send_message(int socket, const ControlMessage& message, int descriptor) {
  Packet packet(const_cast<ControlMessage*>(&message));
  if (descriptor < 0) {
    packet.header.msg_controllen = 0;
  } else {
    cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof descriptor);
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  }
  return ::sendmsg(socket, &packet.header, MSG_DONTWAIT | MSG_NOSIGNAL) == sizeof message;
}

std::optional<std::pair<ControlMessage, Fd>> receive_message(int socket) {
  ControlMessage message;
  Packet packet(&message);
  if (TEMP_FAILURE_RETRY(::recvmsg(socket, &packet.header, MSG_CMSG_CLOEXEC)) != sizeof message) {
    return std::nullopt;
  }
  int descriptor = -1;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&packet.header)) {
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
  }
  return std::pair(message, Fd(descriptor));
}

}  // namespace stoker::agent
