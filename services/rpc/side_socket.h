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
  /// `NotFound` when nobody is waiting.
  static Result<SideSocket> accept(const Fd& listener);
  static Result<SideSocket> connect(const std::string& path, std::uint64_t routing_id);

  SideSocket(SideSocket&&) = default;
  SideSocket& operator=(SideSocket&&) = delete;
  /// Hangs up, even if a forked child holds a copy of the descriptor.
  ~SideSocket();

  int descriptor() const { return fd_.get(); }
  ucred peer() const;
  /// On an accepted socket, known once `receive` has seen the first packet.
  std::optional<std::uint64_t> routing_id() const { return routing_id_; }

  Status send(std::uint64_t tag, const std::vector<Fd>& descriptors);
  /// Takes in what has arrived. False once the peer has hung up or broken the protocol.
  bool receive();
  /// The descriptors that were sent ahead of a call or its reply, which says there are `count`.
  Result<std::vector<Fd>> claim(std::uint64_t tag, std::size_t count);

 private:
  explicit SideSocket(Fd fd) : fd_(std::move(fd)) {}

  Fd fd_;
  std::optional<std::uint64_t> routing_id_;
  std::map<std::uint64_t, std::vector<Fd>> unclaimed_;
};

/// `send` and `claim` for a connection that has no side socket if it crosses hosts.
Status send_ahead(std::optional<SideSocket>& side, std::uint64_t tag,
                  const std::vector<Fd>& descriptors);
Result<std::vector<Fd>> claim(std::optional<SideSocket>& side, std::uint64_t tag,
                              std::size_t count);

/// A routing id as ZeroMQ carries it.
inline std::string routing_name(std::uint64_t id) { return fmt::format("{:016x}", id); }

}  // namespace stoker::rpc
