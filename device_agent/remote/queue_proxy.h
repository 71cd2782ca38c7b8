#pragma once

#include <optional>

#include "common/event_loop.h"
#include "services/contracts/device/launch_queue.h"
#include "services/rpc/call.h"
#include "services/schema/agent.capnp.h"

namespace stoker::agent {

/// Operates a launch queue for a client on another host, which cannot map it. The client's
/// `QueueRelay` sends batches of commands. The proxy writes them into the queue, and polls it until
/// there is progress to report. The loop and the queue must outlive the proxy. Use it only on the
/// loop's thread.
class QueueProxy {
 public:
  QueueProxy(EventLoop& loop, LaunchQueue& queue) : loop_(loop), queue_(queue) {}
  QueueProxy(const QueueProxy&) = delete;
  QueueProxy& operator=(const QueueProxy&) = delete;
  ~QueueProxy();

  /// Appends the call's commands, and answers the previous call if that is still waiting. On
  /// success the proxy answers this call later. On failure the caller must.
  Status accept(const rpc::Call<schema::AgentRelay>& call);

 private:
  /// Answers the waiting call if there is news, and otherwise schedules another poll. The pause
  /// grows with `waited`.
  void poll(Duration waited);
  void stop_polling();
  void answer();

  EventLoop& loop_;
  LaunchQueue& queue_;
  std::optional<rpc::Call<schema::AgentRelay>> waiting_;
  std::optional<EventLoop::Timer> next_poll_;
};

}  // namespace stoker::agent
