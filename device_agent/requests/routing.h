#pragma once

#include "device_agent/supervisor/supervisor.h"

/// Connects the requests of agent.capnp to their handlers. Each request has one handler, in the
/// file for its subject, and every handler runs on the event loop's thread.
namespace stoker::agent {

/// Each registers one file's handlers with the supervisor's server.
void route_device_requests(Supervisor& supervisor);
void route_memory_requests(Supervisor& supervisor);
void route_launch_requests(Supervisor& supervisor);
void route_model_requests(Supervisor& supervisor);
void route_remote_requests(Supervisor& supervisor);

using rpc::Call;
template <class Method>
using Reply = typename Call<Method>::Reply;

/// Serves a method to this host's clients, and to other hosts whose keys may run kernels.
template <class Method, class Handler>
void serve(Supervisor& supervisor, Handler handler) {
  supervisor.host().server.handle<Method>(std::move(handler));
  supervisor.host().server.expose<Method>(rpc::Right::kRun);
}

/// Routes a request to a handler that returns its answer: a `Result` of the reply, or a `Status` if
/// the reply is empty.
template <class Method, class Answer>
void route(Supervisor& supervisor, Answer (*handler)(Supervisor&, const Call<Method>&)) {
  serve<Method>(supervisor, [&supervisor, handler](const Call<Method>& call) {
    call.finish(handler(supervisor, call));
  });
}

/// The same for a handler that takes the session's client. The request fails without reaching the
/// handler if the session has no device open.
template <class Method, class Answer>
void route(Supervisor& supervisor, Answer (*handler)(Supervisor&, Client&, const Call<Method>&)) {
  serve<Method>(supervisor, [&supervisor, handler](const Call<Method>& call) {
    const Result<Client*> client = supervisor.find_client(call.peer().session);
    client ? call.finish(handler(supervisor, **client, call)) : call.fail(client.error());
  });
}

/// The same for a handler that answers later. Success means that it has arranged for the answer,
/// and an error is sent as the answer now.
template <class Method>
void route_deferred(Supervisor& supervisor,
                    Status (*handler)(Supervisor&, Client&, const Call<Method>&)) {
  serve<Method>(supervisor, [&supervisor, handler](const Call<Method>& call) {
    const Result<Client*> client = supervisor.find_client(call.peer().session);
    const Status accepted = client ? handler(supervisor, **client, call) : client.error();
    if (!accepted) {
      call.fail(accepted.error());
    }
  });
}

/// Attaches a copy of `descriptor` to the reply, unless the peer is on another host.
template <class Message>
Status attach_descriptor(const rpc::Peer& peer, Message& reply, int descriptor) {
  if (!peer.remote()) {
    STOKER_ASSIGN(Fd copy, duplicate(descriptor));
    reply.attach(std::move(copy));
  }
  return {};
}

/// Views an array or a vector in the form that Cap'n Proto's list setters take.
template <class List>
auto to_array_ptr(const List& values) {
  return kj::arrayPtr(std::data(values), std::size(values));
}

}  // namespace stoker::agent
