#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <mutex>

#include "services/rpc/channel.h"
#include "services/schema/agent.capnp.h"
#include "stoker/stack.h"

namespace stoker::agent {

/// One session with the agent. What the agent holds for it cannot be rebuilt, so it never
/// reconnects: once a call gets no answer, every later one is `DeviceLost`. Thread-safe.
class AgentSession {
 public:
  static Result<std::shared_ptr<AgentSession>> connect(const Stack& stack);
  explicit AgentSession(rpc::ChannelOptions options);

  /// Cheap enough for every launch.
  Status check() const;
  /// False in a forked child, which must touch neither the session nor locks around it.
  bool in_owning_process() const;
  void close();

  /// Not interruptible, since an abandoned reply would leak what it names.
  template <class Method>
  Result<rpc::Reply<Method>> call(rpc::Request<Method>& request) {
    STOKER_TRY(check());
    auto reply = channel_.send<Method>(request, Deadline::never()).get();
    if (!reply &&
        (reply.error().code == Code::kUnavailable || reply.error().code == Code::kTimeout)) {
      give_up();
      STOKER_TRY(check());
    }
    return reply;
  }

  template <class Method>
  Result<rpc::Reply<Method>> call() {
    rpc::Request<Method> request;
    return call<Method>(request);
  }

  /// For calls whose `Timeout` or `Unavailable` is an answer, and those that may be interrupted.
  template <class Method>
  Result<rpc::Reply<Method>> ask(rpc::Request<Method>& request) {
    STOKER_TRY(check());
    return channel_.call<Method>(request, Deadline::never());
  }

 private:
  enum class State : uint8_t { kOpen, kClosed, kLost };
  void give_up();

  rpc::Channel channel_;
  const pid_t owner_;
  uint64_t session_ = 0;
  std::atomic<State> state_ = State::kOpen;
};

/// The one descriptor that a reply carries.
template <class Reply>
Result<Fd> take_descriptor(const Reply& reply) {
  std::vector<Fd> descriptors = reply.take_descriptors();
  if (descriptors.size() != 1) {
    return fail(Code::kOverloaded, "a descriptor from the device agent was lost; raise ulimit -n");
  }
  return std::move(descriptors[0]);
}

}  // namespace stoker::agent
