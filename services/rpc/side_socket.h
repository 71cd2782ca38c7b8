#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/fd.h"

namespace stoker::rpc {

/// The SOCK_SEQPACKET connection beside a ZeroMQ one, for what ZeroMQ cannot do: pass descriptors,
/// name the peer, and report its end. Each packet is a 64-bit tag and some descriptors. The
/// client's first tag is its ZeroMQ routing id; every other is a call's id. Never blocks. Not
/// thread-safe.
class SideSocket {
 public:
  static Result<Fd> listen(const std::string& path);
  /// Accepts a client. The error is `NotFound` when none is waiting.
  static Result<SideSocket> accept(const Fd& listener);
  static Result<SideSocket> connect(const std::string& path, std::uint64_t routing_id);

  SideSocket(SideSocket&&) = default;
  SideSocket& operator=(SideSocket&&) = delete;
  /// Hangs up, even if a forked child holds a copy of the descriptor.
  ~SideSocket();

  int descriptor() const { return fd_.get(); }
  ucred peer() const;
  /// The client's ZeroMQ routing id. An accepted socket knows it once `receive` has read the first
  /// packet.
  std::optional<std::uint64_t> routing_id() const { return routing_id_; }

  Status send(std::uint64_t tag, const std::vector<Fd>& descriptors);
  /// Reads the packets that have arrived, and keeps their descriptors for `take`. Returns false
  /// once the peer has hung up or broken the protocol.
  bool receive();
  /// Takes the descriptors that were sent ahead of a request or reply, whose header says that there
  /// are `count` of them.
  Result<std::vector<Fd>> take(std::uint64_t tag, std::size_t count);

 private:
  explicit SideSocket(Fd fd) : fd_(std::move(fd)) {}

  Fd fd_;
  std::optional<std::uint64_t> routing_id_;
  std::map<std::uint64_t, std::vector<Fd>> untaken_;
};

/// These are `send` and `take` for a connection that may have no side socket, because it crosses
/// hosts. Passing any descriptor is then `Unsupported`.
Status send_ahead(std::optional<SideSocket>& side, std::uint64_t tag,
                  const std::vector<Fd>& descriptors);
Result<std::vector<Fd>> take_sent_ahead(std::optional<SideSocket>& side, std::uint64_t tag,
                                        std::size_t count);

/// A routing id as ZeroMQ carries it.
inline std::string routing_name(std::uint64_t id) { return fmt::format("{:016x}", id); }

}  // namespace stoker::rpc
