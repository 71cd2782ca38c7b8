#include "services/cli/supervisor/tcp_traffic.h"

#include <arpa/inet.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "common/fd.h"
#include "services/cli/supervisor/process_table.h"

namespace stoker::cli {
namespace {

std::uint64_t bytes_carried(nlmsghdr& message) {
  auto* attribute =
      reinterpret_cast<rtattr*>(static_cast<inet_diag_msg*>(NLMSG_DATA(&message)) + 1);
  int left = static_cast<int>(message.nlmsg_len - NLMSG_LENGTH(sizeof(inet_diag_msg)));
  for (; RTA_OK(attribute, left); attribute = RTA_NEXT(attribute, left)) {
    if (attribute->rta_type == INET_DIAG_INFO) {
      tcp_info info{};
      std::memcpy(&info, RTA_DATA(attribute),
                  std::min<size_t>(sizeof info, RTA_PAYLOAD(attribute)));
      return info.tcpi_bytes_acked + info.tcpi_bytes_received;
    }
  }
  return 0;
}

/// Asks the kernel for its TCP sockets of one family, as sock_diag(7) describes.
void read_sockets(std::uint8_t family, int ignored_port,
                  std::map<std::uint64_t, std::uint64_t>& counts) {
  const Fd kernel(::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{{.nlmsg_len = sizeof request,
             .nlmsg_type = SOCK_DIAG_BY_FAMILY,
             .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP},
            {.sdiag_family = family,
             .sdiag_protocol = IPPROTO_TCP,
             .idiag_ext = 1U << (INET_DIAG_INFO - 1U),
             .idiag_states = ~0U}};
  if (::send(kernel.get(), &request, sizeof request, 0) < 0) {
    return;
  }
  std::vector<nlmsghdr> buffer(4096);
  for (ssize_t size = 0;
       (size = ::recv(kernel.get(), buffer.data(), buffer.size() * sizeof(nlmsghdr), 0)) > 0;) {
    for (nlmsghdr* message = buffer.data(); NLMSG_OK(message, size);
         message = NLMSG_NEXT(message, size)) {
      if (message->nlmsg_type != SOCK_DIAG_BY_FAMILY) {
        return;
      }
      const auto& socket = *static_cast<const inet_diag_msg*>(NLMSG_DATA(message));
      if (ntohs(socket.id.idiag_sport) != ignored_port &&
          ntohs(socket.id.idiag_dport) != ignored_port) {
        counts[socket.idiag_inode] = bytes_carried(*message);
      }
    }
  }
}

}  // namespace

void TcpTraffic::sample(int ignored_port) {
  before_ = std::exchange(now_, {});
  read_sockets(AF_INET, ignored_port, now_);
  read_sockets(AF_INET6, ignored_port, now_);
}

std::uint64_t TcpTraffic::bytes_of(pid_t pid) const {
  const Path folder = fmt::format("/proc/{}/fd", pid);
  std::uint64_t bytes = 0;
  for (const int descriptor : numbers_in(folder)) {
    std::error_code closed;
    const Path link = std::filesystem::read_symlink(folder / std::to_string(descriptor), closed);
    const std::uint64_t inode = number_after(link, "socket:[");
    if (inode != 0 && now_.contains(inode)) {
      bytes += now_.at(inode) - (before_.contains(inode) ? before_.at(inode) : 0);
    }
  }
  return bytes;
}

}  // namespace stoker::cli
