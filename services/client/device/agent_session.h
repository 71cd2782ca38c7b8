#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <mutex>

#include "services/contracts/device/launch_queue.h"
#include "services/rpc/channel.h"
#include "services/schema/agent.capnp.h"
#include "stoker/stack.h"

namespace stoker::agent {

/// A client's connection to the agent, for one opened device. The memory and kernels that the agent
/// holds for a session cannot be rebuilt, so unlike Stoker's other clients it never reconnects:
/// once a call gets no answer, every later one is `DeviceLost`. Thread-safe.
class AgentSession {
 public:
  /// Connects to this host's agent or, if `address` is given as KEY@HOST:PORT, to another host's.
  static Result<std::shared_ptr<AgentSession>> connect(
      const Stack& stack, std::optional<std::string_view> address = {});
  explicit AgentSession(rpc::ChannelOptions options);

  /// Fails if the session is closed or lost, or if this is a forked child. It is cheap enough for
  /// every launch.
  Status check() const;
  /// False in a forked child. The child must not use the session, nor take any lock near it, since
  /// a thread that no longer exists may have held that lock at the fork.
  bool in_owning_process() const;
  bool remote() const { return channel_.remote(); }
  /// Has the agent free everything. Later calls are `InvalidArgument`.
  void close();

  /// Makes a call and waits for its reply. `Timeout` or `Unavailable` is taken to mean that the
  /// agent is gone. Ctrl-C does not interrupt the wait, since abandoning a reply would leak the
  /// buffer or kernel that it names.
  template <class Method>
  Result<rpc::Reply<Method>> call(rpc::Request<Method>& request) {
    STOKER_TRY(check());
    auto answer = channel_.send<Method>(request, Deadline::never());
    // Spin briefly before sleeping. A call passes through six threads, and waking an idle core
    // costs each of them more than its work does.
    spin_until([&] { return answer.wait_for(0s) == std::future_status::ready; }, 300us);
    auto reply = answer.get();
    if (!reply &&
        (reply.error().code == Code::kUnavailable || reply.error().code == Code::kTimeout)) {
      mark_lost();
      STOKER_TRY(check());
    }
    return reply;
  }

  template <class Method>
  Result<rpc::Reply<Method>> call() {
    rpc::Request<Method> request;
    return call<Method>(request);
  }

  /// Like `call`, but Ctrl-C can interrupt it, and it returns `Timeout` and `Unavailable` as they
  /// are. Use it for methods that take long, or for which those codes are ordinary answers.
  template <class Method>
  Result<rpc::Reply<Method>> ask(rpc::Request<Method>& request) {
    STOKER_TRY(check());
    return channel_.call<Method>(request, Deadline::never());
  }

  /// Makes a call without waiting. `done` gets the reply on the channel's thread. Any error ends
  /// the session instead.
  template <class Method, class Done>
  void send(rpc::Request<Method>& request, const Done& done) {
    if (check()) {
      channel_.send<Method>(request, Deadline::never(),
                            [this, done](const Result<rpc::Reply<Method>>& reply) {
                              reply ? done(reply->get()) : mark_lost();
                            });
    }
  }

  /// Takes the `count` descriptors that a reply carries. If any was dropped on the way, every
  /// result is an error. Descriptors cannot come from another host, so there every result is an
  /// empty `Fd`.
  template <class Reply>
  std::vector<Result<Fd>> take_descriptors(const Reply& reply, std::size_t count) const {
    std::vector<Fd> received = remote() ? std::vector<Fd>(count) : reply.take_descriptors();
    std::vector<Result<Fd>> descriptors;
    for (std::size_t i = 0; i < count; ++i) {
      if (received.size() == count) {
        descriptors.emplace_back(std::move(received[i]));
      } else {
        descriptors.emplace_back(fail(
            Code::kOverloaded, "a descriptor from the device agent was lost; raise ulimit -n"));
      }
    }
    return descriptors;
  }

  template <class Reply>
  Result<Fd> take_descriptor(const Reply& reply) const {
    return std::move(take_descriptors(reply, 1)[0]);
  }

 private:
  enum class State : uint8_t { kOpen, kClosed, kLost };
  /// Marks the session as lost.
  void mark_lost();

  const pid_t owner_;
  uint64_t session_ = 0;
  std::atomic<State> state_ = State::kOpen;
  /// It is declared last so that it is destroyed first, since its callbacks use the other members.
  rpc::Channel channel_;
};

}  // namespace stoker::agent
