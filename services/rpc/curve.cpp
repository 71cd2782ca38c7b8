#include "services/rpc/curve.h"

#include <netdb.h>

#include <array>
#include <cstring>

#include "common/digest.h"

namespace stoker::rpc {
namespace {

constexpr const char* kMonitorAddress = "inproc://monitor";

/// Decodes a hexadecimal key. It is 32 bytes long, like a digest, so that parser serves.
std::string raw_key(const std::string& hex) {
  return std::string(text_of(Digest::from_hex(hex).value_or(Digest()).bytes));
}

/// Sets the limits that end a connection when the network is partitioned, or when the peer never
/// finishes its handshake.
void set_timeouts(zmq::socket_t& socket, const std::string& address) {
  socket.set(zmq::sockopt::heartbeat_ivl, 5'000);
  socket.set(zmq::sockopt::heartbeat_timeout, 30'000);
  socket.set(zmq::sockopt::handshake_ivl, 30'000);
  // ZeroMQ 4.3.4 aborts at the next heartbeat if a connection is reset while its queue is full.
  socket.set(zmq::sockopt::rcvhwm, 0);
  socket.set(zmq::sockopt::ipv6, address.starts_with('['));
}

/// ZeroMQ binds to an IP address or an interface, and not to a host's name.
std::string with_name_resolved(const std::string& address) {
  const std::size_t colon = address.rfind(':');
  addrinfo hints{};
  hints.ai_family = AF_INET;
  addrinfo* found = nullptr;
  if (::getaddrinfo(address.substr(0, colon).c_str(), nullptr, &hints, &found) != 0) {
    return address;
  }
  std::array<char, NI_MAXHOST> host{};
  ::getnameinfo(found->ai_addr, found->ai_addrlen, host.data(), host.size(), nullptr, 0,
                NI_NUMERICHOST);
  ::freeaddrinfo(found);
  return host.data() + address.substr(colon);
}

/// The answer to a request of ZeroMQ's authentication protocol (RFC 27).
Frames authenticate(const Frames& request, const AllowList& allowed) {
  const std::string key = request.size() == 7 && request[5].to_string_view() == "CURVE"
                              ? to_hex(bytes_of(request[6].to_string_view()))
                              : "";
  const bool listed = allowed.contains(key);
  Frames reply;
  for (const std::string& part : std::initializer_list<std::string>{
           "1.0", request[1].to_string(), listed ? "200" : "400", "", listed ? key : "", ""}) {
    reply.emplace_back(part);
  }
  return reply;
}

Error connection_error(const zmq::message_t& report, const Remote& remote) {
  std::uint16_t event = 0;
  std::memcpy(&event, report.data(), sizeof event);
  switch (event) {
    case ZMQ_EVENT_HANDSHAKE_FAILED_AUTH:
      return fail(Code::kPermissionDenied,
                  "{} does not list this key; there, run `stoker keys allow {} …`, with --stager "
                  "for a stager",
                  remote.address, remote.identity.public_key);
    case ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL:
    case ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL:
      return fail(Code::kUnavailable, "the handshake with {} failed; is its key {}?",
                  remote.address, remote.server_key);
    default:
      return fail(Code::kUnavailable, "{} is not reachable", remote.address);
  }
}

}  // namespace

Result<std::unique_ptr<CurveListener>> CurveListener::bind(EventLoop& loop,
                                                           const std::string& address,
                                                           const Identity& identity,
                                                           const AllowList& allowed,
                                                           Receiver receiver) {
  auto listener = std::make_unique<CurveListener>();
  STOKER_ASSIGN(listener->authenticator_,
                FrameSocket::open(
                    loop, zmq::socket_type::rep,
                    [self = listener.get(), &allowed](const Frames& request) {
                      self->authenticator_->send(authenticate(request, allowed));
                    },
                    [](zmq::socket_t& socket) { socket.bind("inproc://zeromq.zap.01"); }));
  STOKER_ASSIGN(listener->socket_,
                FrameSocket::open(
                    loop, zmq::socket_type::router,
                    [receiver = std::move(receiver)](Frames frames) {
                      const char* key = zmq_msg_gets(frames.back().handle(), "User-Id");
                      receiver(key != nullptr ? key : "", std::move(frames));
                    },
                    [&](zmq::socket_t& socket) {
                      set_timeouts(socket, address);
                      socket.set(zmq::sockopt::curve_server, true);
                      socket.set(zmq::sockopt::curve_secretkey, raw_key(identity.secret_key));
                      socket.set(zmq::sockopt::zap_domain, "stoker");
                      socket.bind("tcp://" + with_name_resolved(address));
                      listener->address_ =
                          socket.get(zmq::sockopt::last_endpoint).substr(std::strlen("tcp://"));
                    },
                    listener->authenticator_.get()));
  return listener;
}

Result<CurveConnection> connect_curve(EventLoop& loop, const Remote& remote,
                                      const std::string& routing_id, FrameSocket::Receiver receiver,
                                      std::function<void(const Error&)> lost) {
  CurveConnection connection;
  STOKER_ASSIGN(connection.monitor,
                FrameSocket::open(
                    loop, zmq::socket_type::pair,
                    [remote, lost = std::move(lost)](const Frames& report) {
                      lost(connection_error(report[0], remote));
                    },
                    [](zmq::socket_t& socket) { socket.connect(kMonitorAddress); }));
  STOKER_ASSIGN(
      connection.socket,
      FrameSocket::open(
          loop, zmq::socket_type::dealer, std::move(receiver),
          [&](zmq::socket_t& socket) {
            zmq_socket_monitor(
                socket.handle(), kMonitorAddress,
                ZMQ_EVENT_CLOSED | ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_HANDSHAKE_FAILED_AUTH |
                    ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL | ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL);
            set_timeouts(socket, remote.address);
            socket.set(zmq::sockopt::connect_timeout, 10'000);
            socket.set(zmq::sockopt::curve_serverkey, raw_key(remote.server_key));
            socket.set(zmq::sockopt::curve_publickey, raw_key(remote.identity.public_key));
            socket.set(zmq::sockopt::curve_secretkey, raw_key(remote.identity.secret_key));
            socket.set(zmq::sockopt::routing_id, routing_id);
            socket.connect("tcp://" + remote.address);
          },
          connection.monitor.get()));
  return connection;
}

}  // namespace stoker::rpc
