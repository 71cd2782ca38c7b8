#pragma once

#include <optional>

#include "common/event_loop.h"
#include "services/contracts/device/launch_queue.h"
#include "services/rpc/call.h"
#include "services/schema/agent.capnp.h"

namespace stoker::agent {

/// Uses a launch queue on behalf of a client on another host. It looks at the queue only while
/// that client has work in it. For the loop's thread only.
class QueueProxy {
 public:
  QueueProxy(EventLoop& loop, LaunchQueue& queue) : loop_(loop), queue_(queue) {}
  QueueProxy(const QueueProxy&) = delete;
  QueueProxy& operator=(const QueueProxy&) = delete;
  ~QueueProxy();

  /// On success the call is answered later.
  Status accept(const rpc::Call<schema::AgentRelay>& call);

 private:
  void look(Duration waited);
  void stop_looking();
  void answer();

  EventLoop& loop_;
  LaunchQueue& queue_;
  std::optional<rpc::Call<schema::AgentRelay>> waiting_;
  std::optional<EventLoop::Timer> next_look_;
};

}  // namespace stoker::agent
