#include "device_agent/supervisor/watchdog.h"

#include <algorithm>

namespace stoker::agent {
namespace {

bool runs_elsewhere(const LaunchQueue& queue, const CommandRing& ring, Operation operation) {
  return std::ranges::any_of(queue.rings, [&](const CommandRing& other) {
    const QueuedCommand* running = running_command(other);
    return &other != &ring && running != nullptr &&
           (running->operation == Operation::kModel ? Operation::kLaunch : running->operation) ==
               operation;
  });
}

}  // namespace

std::optional<Watchdog::Overdue> Watchdog::check(const LaunchQueue& queue, Instant now) {
  for (uint32_t stream = 0; stream < kMaxStreams; ++stream) {
    const CommandRing& ring = queue.rings[stream];
    const uint64_t command = ring.completed;
    const State state = state_of(queue, ring, command);
    Observation& seen = observations_[stream];
    if (seen.command != command || seen.state != state) {
      seen = {command, state, now};
    } else if (state == State::kWaiting && now - seen.since > kStallLimit) {
      return Overdue{stream, std::nullopt};
    } else if (state == State::kRunning) {
      const Duration limit =
          std::chrono::milliseconds(ring.commands[command % kRingCapacity].timeout_ms);
      if (limit != 0s && now - seen.since > limit) {
        return Overdue{stream, limit};
      }
    }
  }
  return std::nullopt;
}

Watchdog::State Watchdog::state_of(const LaunchQueue& queue, const CommandRing& ring,
                                   uint64_t command) const {
  if (ring.submitted == command) {
    return State::kUntimed;
  }
  const QueuedCommand& next = ring.commands[command % kRingCapacity];
  const auto behind = [&](Operation other) {
    return has_driver_ && runs_elsewhere(queue, ring, other);
  };
  if (ring.started > command) {
    return next.operation == Operation::kLoad && behind(Operation::kLaunch) ? State::kUntimed
                                                                            : State::kRunning;
  }
  const bool waits_for_stream = next.operation == Operation::kWait &&
                                queue.rings[next.target % kMaxStreams].completed < next.position;
  const bool held_back = waits_for_stream || queue.paused != 0 || behind(Operation::kLaunch) ||
                         behind(Operation::kLoad);
  return held_back ? State::kUntimed : State::kWaiting;
}

const QueuedCommand* running_command(const CommandRing& ring) {
  const uint64_t command = ring.completed;
  return ring.started > command ? &ring.commands[command % kRingCapacity] : nullptr;
}

}  // namespace stoker::agent
