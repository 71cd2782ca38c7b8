#pragma once

#include <functional>
#include <memory>

#include "services/rpc/access.h"
#include "services/rpc/frame_socket.h"

/// ZeroMQ over TCP, which is always encrypted and authenticated both ways.
namespace stoker::rpc {

/// A ROUTER that admits only listed keys. For the loop's thread only.
class CurveListener {
 public:
  /// Gets each message with its sender's public key.
  using Receiver = std::function<void(const std::string& key, Frames)>;

  /// `allowed` must outlive the listener, and is consulted at each handshake.
  static Result<std::unique_ptr<CurveListener>> bind(EventLoop& loop, const std::string& address,
                                                     const Identity& identity,
                                                     const AllowList& allowed, Receiver receiver);

  FrameSocket& socket() { return *socket_; }
  /// HOST:PORT, with the port that was really taken.
  const std::string& address() const { return address_; }

 private:
  // Without this handler, CURVE would admit any key.
  std::unique_ptr<FrameSocket> gatekeeper_;
  std::unique_ptr<FrameSocket> socket_;
  std::string address_;
};

/// A DEALER to another host, and what tells of its end.
struct CurveConnection {
  std::unique_ptr<FrameSocket> monitor;
  std::unique_ptr<FrameSocket> socket;
};

/// `lost` is called, perhaps more than once, when the connection fails or ends.
Result<CurveConnection> connect_curve(EventLoop& loop, const Remote& remote,
                                      const std::string& routing_id, FrameSocket::Receiver receiver,
                                      std::function<void(const Error&)> lost);

}  // namespace stoker::rpc
