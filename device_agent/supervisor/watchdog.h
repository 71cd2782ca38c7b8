#pragma once

#include <array>
#include <optional>

#include "common/clock.h"
#include "services/contracts/device/launch_queue.h"

namespace stoker::agent {

/// Enforces the timeouts of one launch queue from outside the executor, by checking the rings'
/// counts periodically. So a launch pays nothing for its timeout, and a hung or stopped executor
/// cannot escape it. A timeout is noticed late by up to two periods, and never early. Not
/// thread-safe.
class Watchdog {
 public:
  /// How long an executor may leave a command unstarted when nothing is holding it back.
  static constexpr Duration kStallLimit = 30s;

  struct Overdue {
    uint32_t stream;
    /// The timeout that the command exceeded. It is empty if the executor never started the
    /// command.
    std::optional<Duration> limit;
  };

  /// A device's driver may make loading or unloading wait for the kernels of every stream. So with
  /// `has_driver`, a load or an unstarted command is not timed while another stream is busy.
  explicit Watchdog(bool has_driver = false) : has_driver_(has_driver) {}

  /// Returns a stream whose oldest unfinished command is overdue, if there is one.
  std::optional<Overdue> check(const LaunchQueue& queue, Instant now);

 private:
  /// The state of a ring's oldest unfinished command. It is `kUntimed` if there is no such command,
  /// or if it has a good reason to wait.
  enum class State : uint8_t { kUntimed, kWaiting, kRunning };

  /// A ring's oldest unfinished command, and since when it has been seen in that state.
  struct Observation {
    uint64_t command = 0;
    State state = State::kUntimed;
    Instant since;
  };

  State state_of(const LaunchQueue& queue, const CommandRing& ring, uint64_t command) const;

  bool has_driver_;
  std::array<Observation, kMaxStreams> observations_;
};

/// Returns the oldest command that the executor has started and not completed, or null. It points
/// into shared memory, which may change at any time.
const QueuedCommand* running_command(const CommandRing& ring);

}  // namespace stoker::agent
