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

/// One session with the agent. What the agent holds for it cannot be rebuilt, so it never
/// reconnects: once a call gets no answer, every later one is `DeviceLost`. Thread-safe.
class AgentSession {
 public:
  /// `address` is KEY@HOST:PORT for an agent on another host.
  static Result<std::shared_ptr<AgentSession>> connect(
      const Stack& stack, std::optional<std::string_view> address = {});
  explicit AgentSession(rpc::ChannelOptions options);

  /// Cheap enough for every launch.
  Status check() const;
  /// False in a forked child, which must touch neither the session nor locks around it.
  bool in_owning_process() const;
  bool remote() const { return channel_.remote(); }
  void close();

  /// Not interruptible, since an abandoned reply would leak what it names.
  template <class Method>
  Result<rpc::Reply<Method>> call(rpc::Request<Method>& request) {
    STOKER_TRY(check());
    auto answer = channel_.send<Method>(request, Deadline::never());
    // The call passes through six threads, and waking an idle core costs each more than its work.
    spin_until([&] { return answer.wait_for(0s) == std::future_status::ready; }, 300us);
    auto reply = answer.get();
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

  /// Does not wait. `done` gets the reply on the channel's thread; an error ends the session.
  template <class Method, class Done>
  void send(rpc::Request<Method>& request, const Done& done) {
    if (check()) {
      channel_.send<Method>(request, Deadline::never(),
                            [this, done](const Result<rpc::Reply<Method>>& reply) {
                              reply ? done(reply->get()) : give_up();
                            });
    }
  }

  /// The `count` descriptors that a reply carries. From another host they are all empty.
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
  void give_up();

  const pid_t owner_;
  uint64_t session_ = 0;
  std::atomic<State> state_ = State::kOpen;
  /// Last, since its callbacks use the rest.
  rpc::Channel channel_;
};

}  // namespace stoker::agent
