#pragma once

#include <array>
#include <memory>
#include <mutex>

#include "common/shared_memory.h"
#include "services/client/device/agent_session.h"
#include "services/contracts/device/launch_queue.h"

namespace stoker::agent {

/// Connects a launch queue to an agent on another host. The client then writes to a private queue,
/// and the relay takes the executor's place in it: it sends the commands to the agent's
/// `QueueProxy`, and writes the progress that comes back into the queue. Commands that are appended
/// while one batch is in flight go together in the next. It must be owned by a `shared_ptr`.
/// Thread-safe.
class QueueRelay : public std::enable_shared_from_this<QueueRelay> {
 public:
  /// The session must outlive every call of the relay's methods.
  QueueRelay(AgentSession& session, std::shared_ptr<const SharedMemory> queue)
      : session_(session), memory_(std::move(queue)) {}

  /// Sends newly appended commands, now or with the next batch. It never blocks.
  void forward();
  /// Sends every unsent command now. Call it before `AgentRecover`, so that both sides count the
  /// same commands as discarded.
  void flush();
  /// Clears the fault and ignores the replies still due. Call it after `AgentRecover`.
  void restart();

 private:
  LaunchQueue& queue() const { return *reinterpret_cast<LaunchQueue*>(memory_->data()); }
  void send_if_due();
  void send();
  void receive(uint64_t epoch, schema::AgentRelay::Reply::Reader reply);

  AgentSession& session_;
  const std::shared_ptr<const SharedMemory> memory_;
  std::mutex mutex_;
  /// How many of each stream's commands have been sent.
  std::array<uint64_t, kMaxStreams> sent_{};
  /// The requests in flight. There are at most two: one that the agent keeps until there is
  /// progress, and one with new commands, which makes it answer the first.
  int unanswered_ = 0;
  /// It counts the restarts, so that a reply from before one is recognised.
  uint64_t epoch_ = 0;
};

}  // namespace stoker::agent
