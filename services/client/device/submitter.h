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

/// What a command needs to stay alive until it has completed or been discarded.
using Holds = std::vector<std::shared_ptr<const void>>;

/// The writing end of a launch queue. It keeps its own counts, since kernels can overwrite the
/// shared ones, and it recovers from a fault at whichever call first sees one. Thread-safe.
class Submitter {
 public:
  /// The life of one executor. The outcome is filled in when it ends.
  struct Epoch {
    std::optional<Error> fault;
    std::array<uint64_t, kMaxStreams> completed{};
  };

  /// The point at which a stream has completed `count` commands.
  struct Position {
    std::shared_ptr<const Epoch> epoch;
    uint32_t stream = 0;
    uint64_t count = 0;
  };

  /// `kYes` spins before it sleeps. `kAsleep` is for work that needs every core.
  enum class Wait : uint8_t { kNo, kYes, kAsleep };

  Submitter(std::shared_ptr<AgentSession> session, SharedMemory queue);

  LaunchQueue& queue() const { return *reinterpret_cast<LaunchQueue*>(memory_->data()); }

  /// Returns the position after the command, or a fault that the stream has yet to report.
  Result<Position> submit(uint32_t stream, const QueuedCommand& command, Holds holds);
  /// Makes the stream's later commands wait until `position` is reached or discarded.
  Status order_after(uint32_t stream, const Position& position);

  /// Whether the position has been reached; the fault, if that discarded the work before it.
  Result<bool> reach(const Position& position, Wait wait);
  /// `reach` for the end of each of the streams from `first` to before `last`.
  Result<bool> drain(uint32_t first, uint32_t last, Wait wait);

  Result<uint32_t> acquire_stream();
  /// The same for one call, which waits for its own work: no `drain` does. It first waits until
  /// fewer than `most` streams are borrowed.
  Result<uint32_t> borrow_stream(uint32_t most);
  void release_stream(uint32_t stream);
  /// Lets go of what completed commands held, and returns whether others still hold anything.
  bool retire();
  /// Lets go of everything, once the session has ended.
  void abandon();

 private:
  struct InFlight {
    uint64_t thread;
    Holds holds;
  };

  struct Lane {
    uint64_t submitted = 0;
    /// One for each of the last commands, until it is known to have completed.
    std::deque<InFlight> in_flight;
    /// The fault that discarded work here, until someone has been told.
    std::shared_ptr<const Epoch> unreported;
    /// The same for each thread whose work it was, so that none takes lost work for done.
    std::map<uint64_t, std::shared_ptr<const Epoch>> owed;
    bool started = false;
    bool taken = false;
    bool borrowed = false;

    uint64_t completed() const { return submitted - in_flight.size(); }
  };

  Result<std::unique_lock<std::mutex>> lock_current();
  Result<std::unique_lock<std::mutex>> lock_with_room(uint32_t stream);
  Result<uint32_t> take_lane();
  Position append(uint32_t stream, const QueuedCommand& command, Holds holds);
  void retire(uint32_t stream);
  Status recover();
  Status take_fault(uint32_t first, uint32_t last);
  void mark_reported(uint32_t stream, const Epoch* epoch);
  void block_until(const Position& position, bool spin) const;

  const std::shared_ptr<AgentSession> session_;
  const std::shared_ptr<const SharedMemory> memory_;
  /// Null unless the agent is on another host.
  const std::shared_ptr<QueueRelay> relay_;
  std::mutex mutex_;
  std::condition_variable released_;
  std::shared_ptr<Epoch> epoch_ = std::make_shared<Epoch>();
  std::array<Lane, kMaxStreams> lanes_;
};

}  // namespace stoker::agent
