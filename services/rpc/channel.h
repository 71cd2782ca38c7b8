#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>

#include "common/clock.h"
#include "services/rpc/access.h"
#include "services/rpc/await.h"
#include "services/rpc/endpoint.h"
#include "services/rpc/message.h"

namespace stoker::rpc {

template <class Method>
using Request = Outgoing<typename Method::Request>;
template <class Method>
using Reply = Incoming<typename Method::Reply>;

struct ChannelOptions {
  Endpoint endpoint{};
  /// If set, this is called when nothing listens at the endpoint, and should start the daemon.
  std::function<Status(Deadline)> start_daemon{};
  /// While calls wait, the channel pings the daemon. Once it has been silent for this long, they
  /// all get `Timeout`, whatever their deadlines.
  Duration silence_limit = 20s;
  /// If set, the channel goes to this other host instead of the endpoint, and cannot pass
  /// descriptors.
  std::optional<Remote> remote{};
  /// If set, this is called before each new connection, and may have the daemon make way for the
  /// one that `start_daemon` starts.
  std::function<Status(Deadline)> retire_outdated{};
};

inline ChannelOptions with_silence_limit(ChannelOptions options, Duration silence_limit) {
  options.silence_limit = silence_limit;
  return options;
}

/// A client's connection to one daemon. Thread-safe.
///
/// It connects at the first call, and again at the first call after the daemon has gone. Calls in
/// flight at that moment get `Unavailable` and are never resent, so the daemon may or may not have
/// done them. The daemon sees requests in the order sent. A forked child gets a session of its own
/// and leaves its parent's alone.
class Channel {
 public:
  explicit Channel(ChannelOptions options);
  /// Ends the session. Calls in flight get `Cancelled`.
  ~Channel();

  /// Sends a request, and calls `done` exactly once with a `Result<Reply<Method>>`. If nothing
  /// could be sent, `done` runs on this thread. Otherwise it runs on the channel's own thread,
  /// where it must not block. If the channel has to connect first, this call blocks while it does.
  template <class Method, class Done>
  void send(Request<Method>& request, Deadline deadline, Done done) {
    exchange(capnp::typeId<Method>(), request.pack(), deadline,
             [done = std::move(done)](Result<Payload> outcome) mutable {
               done(outcome ? Reply<Method>::from(*std::move(outcome))
                            : Result<Reply<Method>>(outcome.error()));
             });
  }

  template <class Method>
  std::future<Result<Reply<Method>>> send(Request<Method>& request, Deadline deadline) {
    auto promise = std::make_shared<std::promise<Result<Reply<Method>>>>();
    auto future = promise->get_future();
    send<Method>(request, deadline, [promise](Result<Reply<Method>> outcome) {
      promise->set_value(std::move(outcome));
    });
    return future;
  }

  /// Sends a request and waits for its reply. An interrupt of this thread ends the wait with
  /// `Cancelled`.
  template <class Method>
  Result<Reply<Method>> call(Request<Method>& request, Deadline deadline) {
    return await(send<Method>(request, deadline));
  }

  bool remote() const { return options_.remote.has_value(); }
  /// Connects now, if not connected, and returns `session()`.
  Result<std::uint64_t> connect(Deadline deadline);
  /// Returns a number that differs for every connection, or 0 while there is none. When it changes,
  /// whatever the daemon held for the earlier session is gone.
  std::uint64_t session() const;

 private:
  using Completion = std::function<void(Result<Payload>)>;
  class Impl;

  void exchange(std::uint64_t method, Result<Payload> payload, Deadline deadline, Completion done);
  Result<Impl*> impl();

  const ChannelOptions options_;
  /// A forked child replaces this without destroying it, because its thread and locks are the
  /// parent's.
  std::atomic<Impl*> impl_ = nullptr;
};

}  // namespace stoker::rpc
