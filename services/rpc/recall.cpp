#include "services/rpc/recall.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/digest.h"
#include "common/interrupt.h"

namespace stoker::rpc {
namespace {

/// Returns a socket that `attach`, which is `bind` or `connect`, has given the endpoint's name.
template <class Attach>
Fd recall_socket(const Endpoint& endpoint, Attach attach) {
  // Clients may spell one home in different ways.
  std::error_code problem;
  const Path resolved = std::filesystem::weakly_canonical(endpoint.directory, problem);
  const Path place = (problem ? endpoint.directory : resolved) / endpoint.name;
  const std::string name =
      fmt::format("stoker-{}-{}", ::geteuid(), Digest::of(place.native()).hex());
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::size_t length = name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  Fd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  return socket && attach(socket.get(), reinterpret_cast<const sockaddr*>(&address), size) == 0
             ? std::move(socket)
             : Fd();
}

}  // namespace

Result<Fd> listen_for_recalls(const Endpoint& endpoint) {
  Fd socket = recall_socket(endpoint, ::bind);
  if (!socket || ::listen(socket.get(), SOMAXCONN) != 0) {
    return fail_errno("cannot take an abstract socket");
  }
  return socket;
}

Status recall(const Endpoint& endpoint, Deadline deadline) {
  const Fd socket = recall_socket(endpoint, ::connect);
  ucred daemon{};
  socklen_t size = sizeof daemon;
  // Any user can take an abstract name, so wait only for a process of this one's.
  if (!socket || ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &daemon, &size) != 0 ||
      daemon.uid != ::geteuid()) {
    return {};
  }
  while (!wait_readable(socket.get(), std::min(deadline, Deadline::after(kInterruptPeriod)))) {
    if (deadline.expired()) {
      return fail(Code::kTimeout, "stoker-{} (process {}) is running but takes no clients",
                  endpoint.name, daemon.pid);
    }
    STOKER_TRY(check_interrupt());
  }
  return {};
}

}  // namespace stoker::rpc
