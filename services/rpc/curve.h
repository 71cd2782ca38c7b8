#pragma once

#include <functional>
#include <memory>

#include "services/rpc/access.h"
#include "services/rpc/frame_socket.h"

/// ZeroMQ over TCP, which is always encrypted and authenticated both ways.
namespace stoker::rpc {

/// Listens on TCP with a ZeroMQ ROUTER socket, and admits only the keys in an allow-list. Only the
/// event loop's thread may use it.
class CurveListener {
 public:
  /// Gets each message with its sender's public key.
  using Receiver = std::function<void(const std::string& key, Frames)>;

  /// `allowed` must outlive the listener, and is consulted at each handshake.
  static Result<std::unique_ptr<CurveListener>> bind(EventLoop& loop, const std::string& address,
                                                     const Identity& identity,
                                                     const AllowList& allowed, Receiver receiver);

  FrameSocket& socket() { return *socket_; }
  /// Returns HOST:PORT with the port that is in use, which matters if port 0 was asked for.
  const std::string& address() const { return address_; }

 private:
  // Without this handler, CURVE would admit any key.
  std::unique_ptr<FrameSocket> authenticator_;
  std::unique_ptr<FrameSocket> socket_;
  std::string address_;
};

/// A ZeroMQ DEALER socket connected to another host, and the monitor socket that reports when the
/// connection fails.
struct CurveConnection {
  std::unique_ptr<FrameSocket> monitor;
  std::unique_ptr<FrameSocket> socket;
};

/// Starts to connect, without waiting. `lost` is called on the loop's thread, perhaps more than
/// once, when the connection fails or ends.
Result<CurveConnection> connect_curve(EventLoop& loop, const Remote& remote,
                                      const std::string& routing_id, FrameSocket::Receiver receiver,
                                      std::function<void(const Error&)> lost);

}  // namespace stoker::rpc
