#pragma once

#include <sys/types.h>

#include <array>
#include <optional>
#include <string>

#include "common/fd.h"
#include "common/files/file_system.h"

namespace stoker::rpc {

/// Where a daemon is found on its host: `<name>.rpc` (ZeroMQ), `<name>.side` (sessions and
/// descriptors) and `<name>.lock`, all in one directory.
struct Endpoint {
  Path directory;
  std::string name;

  Path lock_file() const { return directory / (name + ".lock"); }
  std::array<Path, 2> socket_files() const {
    return {directory / (name + ".rpc"), directory / (name + ".side")};
  }

  /// Locks the endpoint for this process until the descriptor closes, since a second ZeroMQ bind
  /// would silently steal the path. `AlreadyExists`, naming the holder, if it is taken.
  Result<Fd> lock() const;
  /// Returns the process that holds the lock, if any. The holder itself must not call this, because
  /// closing any descriptor of the file releases a POSIX lock.
  std::optional<pid_t> holder() const;
};

/// Short names for an endpoint's sockets, valid while this lives. A socket's path is limited to
/// 107 bytes and a home's is not, so they go through a descriptor of the directory.
class SocketPaths {
 public:
  static Result<SocketPaths> open(const Endpoint& endpoint);
  /// This is `open` for a client. It fails with `NotFound` if the ZeroMQ socket is missing, of
  /// which ZeroMQ itself would say nothing.
  static Result<SocketPaths> find(const Endpoint& endpoint);

  std::string rpc_address() const { return "ipc://" + stem_ + ".rpc"; }
  std::string side_path() const { return stem_ + ".side"; }

 private:
  Fd directory_;
  std::string stem_;
};

}  // namespace stoker::rpc
