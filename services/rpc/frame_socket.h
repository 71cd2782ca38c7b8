#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>
#include <zmq.hpp>

#include "common/event_loop.h"
#include "services/rpc/message.h"

namespace stoker::rpc {

using Frames = std::vector<zmq::message_t>;

/// A ZeroMQ socket driven by an event loop, whose thread alone may use it. Sending never blocks
/// and never drops, so whoever sends must bound what is in flight.
class FrameSocket {
 public:
  /// Gets each incoming message, and must not destroy the socket. Frames beyond the eighth are
  /// dropped, since no valid message has so many.
  using Receiver = std::function<void(Frames)>;

  /// Makes a socket, and calls `attach` to bind or connect it. A ROUTER's messages begin with their
  /// peer's routing id. A DEALER never reconnects, so it cannot silently reach a restarted daemon.
  /// A socket shares its ZeroMQ context with its `sibling`, so the two can talk over inproc.
  static Result<std::unique_ptr<FrameSocket>> open(
      EventLoop& loop, zmq::socket_type type, Receiver receiver,
      const std::function<void(zmq::socket_t&)>& attach, const FrameSocket* sibling = nullptr);
  ~FrameSocket();
  /// Closes a socket, and leaves its context to be destroyed on another thread. Destroying a
  /// context waits for ZeroMQ's thread, which may be stuck resolving a host name.
  static void close_without_waiting(std::unique_ptr<FrameSocket> socket);

  /// Listens at one more address. Connections that were made at the others stay.
  Status bind(const std::string& address);

  /// Queues a message. Returns false if the peer has gone.
  bool send(Frames frames);

 private:
  FrameSocket(EventLoop& loop, zmq::socket_type type, Receiver receiver,
              const FrameSocket* sibling);
  void receive_some();
  void receive_soon();

  EventLoop& loop_;
  Receiver receiver_;
  std::shared_ptr<zmq::context_t> context_;
  zmq::socket_t socket_;
  /// A duplicate of the descriptor that ZeroMQ signals on. ZeroMQ closes the original later, on its
  /// own thread, where TSan cannot see it. Had the loop watched that one, TSan would take the next
  /// user of its number, anywhere in the process, for a race with the loop.
  Fd descriptor_;
  std::optional<EventLoop::Timer> resume_;
};

/// Wraps a payload in a frame without copying it. `token` is released once ZeroMQ has sent the
/// frame.
zmq::message_t to_frame(const Payload& payload, std::shared_ptr<void> token = nullptr);
/// Takes a frame's bytes as a payload. The error is `InvalidArgument` if the frame is too large, or
/// is not a whole number of Cap'n Proto words.
Result<Payload> to_payload(zmq::message_t frame);

template <class Root>
Result<Incoming<Root>> parse_frame(zmq::message_t frame) {
  STOKER_ASSIGN(Payload payload, to_payload(std::move(frame)));
  return Incoming<Root>::from(std::move(payload));
}

}  // namespace stoker::rpc
