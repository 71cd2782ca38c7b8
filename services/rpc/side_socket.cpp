#include "services/rpc/side_socket.h"

#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "services/rpc/message.h"

namespace stoker::rpc {
namespace {

constexpr std::size_t kMaxUntaken = 1024;

constexpr const char* kOneHostOnly = "descriptors cannot be passed to another host";

Fd new_socket() { return Fd(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)); }

sockaddr_un address_of(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  return address;
}

/// One packet, laid out for sendmsg and recvmsg.
struct Packet {
  Packet() {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
  Packet(const Packet&) = delete;
  Packet& operator=(const Packet&) = delete;

  std::uint64_t tag = 0;
  iovec body{&tag, sizeof tag};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxDescriptors * sizeof(int))> control{};
  msghdr header{};
};

std::vector<Fd> descriptors_in(const Packet& packet) {
  std::vector<Fd> descriptors;
  const cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    for (std::size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
      int descriptor = -1;
      std::memcpy(&descriptor, CMSG_DATA(rights) + at, sizeof descriptor);
      descriptors.emplace_back(descriptor);
    }
  }
  return descriptors;
}

}  // namespace

Result<Fd> SideSocket::listen(const std::string& path) {
  Fd fd = new_socket();
  const sockaddr_un address = address_of(path);
  ::unlink(path.c_str());
  if (!fd || ::bind(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::listen(fd.get(), SOMAXCONN) != 0) {
    return fail_errno("cannot listen");
  }
  return fd;
}

Result<SideSocket> SideSocket::accept(const Fd& listener) {
  Fd fd(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!fd) {
    return errno == EAGAIN ? Error{Code::kNotFound, {}} : fail_errno("cannot accept a client");
  }
  return SideSocket(std::move(fd));
}

Result<SideSocket> SideSocket::connect(const std::string& path, std::uint64_t routing_id) {
  SideSocket socket(new_socket());
  const sockaddr_un address = address_of(path);
  if (!socket.fd_ || ::connect(socket.descriptor(), reinterpret_cast<const sockaddr*>(&address),
                               sizeof address) != 0) {
    return fail_errno("cannot connect");
  }
  socket.routing_id_ = routing_id;
  STOKER_TRY(socket.send(routing_id, {}));
  return socket;
}

SideSocket::~SideSocket() {
  if (fd_) {
    ::shutdown(fd_.get(), SHUT_RDWR);
  }
}

ucred SideSocket::peer() const {
  ucred credentials{.pid = 0, .uid = ~uid_t{0}, .gid = ~gid_t{0}};
  socklen_t size = sizeof credentials;
  ::getsockopt(fd_.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &size);
  return credentials;
}

Status SideSocket::send(std::uint64_t tag, const std::vector<Fd>& descriptors) {
  Packet packet;
  packet.tag = tag;
  cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(descriptors.size() * sizeof(int));
  for (std::size_t i = 0; i < descriptors.size(); ++i) {
    const int descriptor = descriptors[i].get();
    std::memcpy(CMSG_DATA(rights) + (i * sizeof descriptor), &descriptor, sizeof descriptor);
  }
  packet.header.msg_controllen = CMSG_SPACE(descriptors.size() * sizeof(int));
  if (::sendmsg(fd_.get(), &packet.header, MSG_NOSIGNAL) < 0) {
    return fail_errno("cannot send on the side socket");
  }
  return {};
}

bool SideSocket::receive() {
  while (untaken_.size() <= kMaxUntaken) {
    Packet packet;
    const ssize_t size = ::recvmsg(fd_.get(), &packet.header, MSG_CMSG_CLOEXEC);
    if (size < 0) {
      return errno == EAGAIN;
    }
    std::vector<Fd> descriptors = descriptors_in(packet);
    if (size != sizeof packet.tag) {
      return false;
    }
    if (routing_id_) {
      untaken_[packet.tag] = std::move(descriptors);
    } else {
      routing_id_ = packet.tag;
    }
  }
  return false;
}

Result<std::vector<Fd>> SideSocket::take(std::uint64_t tag, std::size_t count) {
  receive();
  auto found = untaken_.extract(tag);
  if (!found) {
    return fail(Code::kInvalidArgument, "a message's descriptors were not sent ahead of it");
  }
  if (found.mapped().size() != count) {
    return fail(Code::kOverloaded, "{} of {} descriptors arrived; raise the open-file limit",
                found.mapped().size(), count);
  }
  return std::move(found.mapped());
}

Status send_ahead(std::optional<SideSocket>& side, std::uint64_t tag,
                  const std::vector<Fd>& descriptors) {
  if (descriptors.empty()) {
    return {};
  }
  return side ? side->send(tag, descriptors) : Error{Code::kUnsupported, kOneHostOnly};
}

Result<std::vector<Fd>> take_sent_ahead(std::optional<SideSocket>& side, std::uint64_t tag,
                                        std::size_t count) {
  if (count == 0) {
    return std::vector<Fd>();
  }
  return side ? side->take(tag, count) : Error{Code::kUnsupported, kOneHostOnly};
}

}  // namespace stoker::rpc
