#pragma once

#include <array>
#include <memory>
#include <mutex>

#include "common/shared_memory.h"
#include "services/client/device/agent_session.h"
#include "services/contracts/device/launch_queue.h"

namespace stoker::agent {

/// Plays the executor of a launch queue that is private to this process, for an agent on another
/// host: it sends the commands there, and writes back how far they have got. Commands that are
/// appended while a batch travels go together in the next. Thread-safe.
class QueueRelay : public std::enable_shared_from_this<QueueRelay> {
 public:
  /// The session must outlive every call made here.
  QueueRelay(AgentSession& session, std::shared_ptr<const SharedMemory> queue)
      : session_(session), memory_(std::move(queue)) {}

  /// Call after appending. Never waits.
  void forward();
  /// Call before `AgentRecover`, so that both sides count the same commands as discarded.
  void flush();
  /// Call after it.
  void restart();

 private:
  LaunchQueue& queue() const { return *reinterpret_cast<LaunchQueue*>(memory_->data()); }
  void send_if_due();
  void send();
  void receive(uint64_t epoch, schema::AgentRelay::Reply::Reader reply);

  AgentSession& session_;
  const std::shared_ptr<const SharedMemory> memory_;
  std::mutex mutex_;
  std::array<uint64_t, kMaxStreams> sent_{};
  /// At most one that the agent keeps until there is progress, and one on its way to replace that.
  int unanswered_ = 0;
  uint64_t epoch_ = 0;
};

}  // namespace stoker::agent
