#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "common/shared_memory.h"
#include "services/client/device/agent_session.h"
#include "services/client/device/queue_relay.h"
#include "services/contracts/device/launch_queue.h"

namespace stoker::agent {

/// The objects that must stay alive until a command has completed or been discarded.
using KeepAlive = std::vector<std::shared_ptr<const void>>;

/// The client's end of a launch queue: it appends commands to the rings and waits for them. It
/// keeps its own counts, since a kernel can overwrite the shared ones.
///
/// When an executor ends, the first call to notice asks the agent for a new one, and every
/// unfinished command is discarded. The fault is then reported once on each stream that lost work,
/// and once to each thread that had queued that work. Thread-safe.
class Submitter {
 public:
  /// The lifetime of one executor. When it ends, this records the fault, and how many commands each
  /// stream had completed by then.
  struct Epoch {
    std::optional<Error> fault;
    std::array<uint64_t, kMaxStreams> completed{};
  };

  /// The point at which a stream has completed `count` commands. The epoch tells whether a fault
  /// discarded the work before it.
  struct Position {
    std::shared_ptr<const Epoch> epoch;
    uint32_t stream = 0;
    uint64_t count = 0;
  };

  /// How to wait. `kNo` only checks. `kYes` spins briefly and then sleeps. `kAsleep` sleeps at
  /// once, and is for work such as a model that needs every core.
  enum class Wait : uint8_t { kNo, kYes, kAsleep };

  Submitter(std::shared_ptr<AgentSession> session, SharedMemory queue);

  LaunchQueue& queue() const { return *reinterpret_cast<LaunchQueue*>(memory_->data()); }

  /// Appends a command, first waiting for room if the ring is full, and returns the position just
  /// after it. If the stream has an unreported fault, it returns that and appends nothing.
  Result<Position> submit(uint32_t stream, const QueuedCommand& command, KeepAlive keep_alive);
  /// Makes the stream's later commands wait until `position` is reached or discarded. It does not
  /// wait for that itself.
  Status order_after(uint32_t stream, const Position& position);

  /// Waits for a position, and returns whether it has been reached, which can be false only with
  /// `Wait::kNo`. If a fault discarded the work before it, it returns that error every time.
  Result<bool> reach(const Position& position, Wait wait);
  /// Does `reach` for everything queued on the streams from `first` up to but not including `last`.
  /// Borrowed streams are skipped.
  Result<bool> drain(uint32_t first, uint32_t last, Wait wait);

  /// Takes a free stream until `release_stream`. `Overloaded` if there is none.
  Result<uint32_t> acquire_stream();
  /// Takes a stream for one call of a model, after waiting until fewer than `most` are borrowed.
  /// The caller waits for its own work, and `drain` does not.
  Result<uint32_t> borrow_stream(uint32_t most);
  void release_stream(uint32_t stream);
  /// Releases what completed commands kept alive, and returns whether any command is unfinished.
  bool retire();
  /// Releases what all commands kept alive. Call it once the session has ended.
  void abandon();

 private:
  /// A queued command: the thread that submitted it, and what it keeps alive.
  struct InFlight {
    uint64_t thread;
    KeepAlive keep_alive;
  };

  /// The client's own record of one ring.
  struct StreamState {
    uint64_t submitted = 0;
    /// The latest commands, oldest first, which are not yet known to have completed.
    std::deque<InFlight> in_flight;
    /// The epoch whose fault discarded work on this stream, until some call has returned the fault.
    std::shared_ptr<const Epoch> unreported;
    /// The same for each thread that lost work here. Each is told, so that none takes its work for
    /// done because another thread got the error.
    std::map<uint64_t, std::shared_ptr<const Epoch>> unreported_by_thread;
    /// Whether the executor has been asked to start this stream's thread.
    bool started = false;
    bool taken = false;
    bool borrowed = false;

    uint64_t completed() const { return submitted - in_flight.size(); }
  };

  /// Locks the mutex, after checking the session, and recovers if the executor has ended.
  Result<std::unique_lock<std::mutex>> lock_current();
  /// Also returns the stream's unreported fault, or waits until its ring has room.
  Result<std::unique_lock<std::mutex>> lock_with_room(uint32_t stream);
  /// This and the rest, except `block_until`, need the mutex to be held.
  Result<uint32_t> take_stream();
  Position append(uint32_t stream, const QueuedCommand& command, KeepAlive keep_alive);
  void retire(uint32_t stream);
  Status recover();
  /// Returns a fault that one of the streams has yet to report to this thread, and marks it
  /// reported.
  Status take_fault(uint32_t first, uint32_t last);
  void mark_reported(uint32_t stream, const Epoch* epoch);
  void block_until(const Position& position, bool spin) const;

  const std::shared_ptr<AgentSession> session_;
  const std::shared_ptr<const SharedMemory> memory_;
  /// It is null unless the agent is on another host.
  const std::shared_ptr<QueueRelay> relay_;
  std::mutex mutex_;
  std::condition_variable released_;
  std::shared_ptr<Epoch> epoch_ = std::make_shared<Epoch>();
  std::array<StreamState, kMaxStreams> streams_;
};

}  // namespace stoker::agent
