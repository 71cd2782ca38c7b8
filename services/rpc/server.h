#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "common/event_loop.h"
#include "services/rpc/call.h"
#include "services/rpc/endpoint.h"

namespace stoker::rpc {

/// What metrics and traces record of a request that has been answered.
struct AnsweredRequest {
  /// The method's name, or "unknown" if the request named none that the server has.
  std::string_view method = "unknown";
  std::optional<Code> error{};
  Instant received = std::chrono::steady_clock::now();
  RequestId id{};
  /// The client's pid. It is zero for a client on another host or in another container, whose
  /// thread ids mean nothing here.
  pid_t client = 0;
  ThreadTime called{};
  ThreadTime sent{};
};

/// Serves one endpoint to this process's own user, and exposed methods to listed keys. It lives on
/// an event loop, whose thread alone may use it and runs every callback given here. The loop must
/// outlive it.
class Server {
 public:
  explicit Server(EventLoop& loop);
  ~Server();

  /// Registers the handler of a method. It is given a `Call<Method>` whose request is known to be
  /// well formed.
  template <class Method, class Handler>
  void handle(Handler handler) {
    add_method(capnp::Schema::from<Method>(),
               [handler = std::move(handler)](Payload payload,
                                              std::shared_ptr<Responder> responder) mutable {
                 auto request = Incoming<typename Method::Request>::from(std::move(payload));
                 if (request) {
                   handler(Call<Method>(*std::move(request), std::move(responder)));
                 } else {
                   responder->answer(request.error());
                 }
               });
  }

  /// Lets clients on other hosts that have `right` call a method that is already handled.
  template <class Method>
  void expose(Right right) {
    expose_method(capnp::typeId<Method>(), right);
  }

  /// Calls back when a client disconnects or its process ends, even if a forked child still holds
  /// its socket. No request of that session is handled afterwards.
  void on_session_end(std::function<void(const Peer&)> callback);

  /// A callback that is told of every answer, failures included.
  using Observer = std::function<void(const AnsweredRequest&)>;
  void observe(Observer observer);

  /// Serves every user whom the permissions of the endpoint's directory let in.
  void admit_other_users();

  /// Starts to serve this host. It replaces whatever sockets are at the endpoint, so the caller
  /// must hold the endpoint's lock. Calling it again makes new sockets, and ends no session.
  Status listen(const Endpoint& endpoint);
  /// Takes no more clients from this host. Those that are connected are still served.
  void stop_listening();

  /// Starts to serve other hosts at HOST:PORT. Returns the address with the port that is in use,
  /// which matters if port 0 was asked for.
  Result<std::string> listen_tcp(const std::string& address, const Identity& identity);
  /// Replaces the allow-list. The sessions of a key whose grant has changed or gone end at once.
  void allow(AllowList keys);

  std::size_t session_count() const;
  /// The clients that have done more than ping the daemon, or call the methods of daemon.capnp.
  std::vector<Peer> working_peers() const;
  std::vector<std::string> method_names() const;

 private:
  using Dispatch = std::function<void(Payload, std::shared_ptr<Responder>)>;
  void add_method(capnp::StructSchema method, Dispatch dispatch);
  void expose_method(std::uint64_t method, Right right);

  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace stoker::rpc
