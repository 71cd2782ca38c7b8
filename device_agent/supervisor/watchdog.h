#pragma once

#include <array>
#include <optional>

#include "common/clock.h"
#include "services/contracts/device/launch_queue.h"

namespace stoker::agent {

/// Times commands from outside, by looking at a queue now and then, so that launches pay nothing
/// and no state of the executor can stop the clock. It errs late by up to two looks.
class Watchdog {
 public:
  /// How long a command may wait for an executor that has nothing else to do.
  static constexpr Duration kStallLimit = 30s;

  struct Overdue {
    uint32_t stream;
    /// The command's own limit. Empty if the executor never started it.
    std::optional<Duration> limit;
  };

  /// A driver may make loading and dropping wait for the kernels of every stream. Then the clock
  /// of a load, and of a command not yet started, runs only once those have ended.
  explicit Watchdog(bool has_driver = false) : has_driver_(has_driver) {}

  std::optional<Overdue> look(const LaunchQueue& queue, Instant now);

 private:
  enum class State : uint8_t { kExcused, kWaiting, kRunning };

  struct Sighting {
    uint64_t command = 0;
    State state = State::kExcused;
    Instant since;
  };

  State state_of(const LaunchQueue& queue, const Ring& ring, uint64_t command) const;

  bool has_driver_;
  std::array<Sighting, kMaxStreams> sightings_;
};

/// The launch or load that the ring's executor has started and not finished, if any.
const QueuedCommand* running_command(const Ring& ring);

}  // namespace stoker::agent
