#include "device_agent/executor/stream_runner.h"

#include <algorithm>
#include <thread>

#include "device_agent/executor/canary.h"
#include "device_agent/executor/last_words.h"

namespace stoker::agent {
namespace {

/// Long enough to catch a client's next launch, even from Python.
constexpr Duration kSpin = 200us;
/// How often a device that has work is asked about it, once spinning is over.
constexpr Duration kPollPeriod = 50us;

[[noreturn]] void die_of_overwritten_queue() {
  die(fail(Code::kKernelFault, "a stray write damaged the launch queue"));
}

}  // namespace

StreamRunner::StreamRunner(LaunchQueue& queue, uint32_t index, ResourceTable& table)
    : queue_(queue),
      ring_(queue.rings.at(index)),
      index_(index),
      table_(table),
      taken_(ring_.completed) {}

void StreamRunner::run() {
  set_current_stream(index_);
  require(invoke(table_.backend().create_stream, table_.device(), &stream_));
  while (true) {
    idle_until(ring_.work, [this] { return ring_.submitted != taken_; });
    if (ring_.submitted - taken_ > kRingSlots) {
      die_of_overwritten_queue();
    }
    switch (const QueuedCommand& command = ring_.slots[taken_ % kRingSlots]; command.operation) {
      case Operation::kLaunch:
        launch(command);
        break;
      case Operation::kLoad:
        load(command);
        break;
      case Operation::kRecord:
        record(command);
        break;
      case Operation::kWait:
        wait(command);
        break;
      default:
        die_of_overwritten_queue();
    }
    ++taken_;
    poll();
  }
}

void StreamRunner::launch(const QueuedCommand& command) {
  start_when_allowed();
  const Result<StokerKernel*> kernel = table_.kernel(command.kernel);
  if (!kernel) {
    die(kernel.error());
  }
  const uint32_t count = std::min(command.argument_count, kMaxParameters);
  std::array<uint64_t, kMaxParameters> extents;
  std::array<const ResourceTable::Segment*, kMaxParameters> guarded{};
  for (uint32_t i = 0; i < count; ++i) {
    const QueuedArgument& argument = command.arguments[i];
    ring_.passed[i] = argument.value;
    extents[i] = argument.extent;
    if (argument.segment != 0) {
      const ResourceTable::Segment& segment = table_.segment(argument.segment);
      ring_.passed[i] += segment.address;
      if (segment.guarded) {
        guarded[i] = &segment;
        paint_canaries(table_, segment);
      }
    }
  }
  const auto& [grid, block] = std::tie(command.grid, command.block);
  const StokerLaunch launch{.struct_size = sizeof launch,
                            .arguments = ring_.passed.data(),
                            .extents = extents.data(),
                            .grid = {grid[0], grid[1], grid[2]},
                            .block = {block[0], block[1], block[2]},
                            .shared_bytes = command.shared_bytes};
  require(invoke(table_.backend().launch, stream_, *kernel, &launch));

  for (uint32_t i = 0; i < count; ++i) {
    if (guarded[i] != nullptr) {
      // Not through `drain`, which would publish the launch as a success.
      for (uint32_t running = 1; running != 0; std::this_thread::yield()) {
        require(invoke(table_.backend().poll_stream, stream_, &running));
      }
      check_canaries(table_, *guarded[i], i);
    }
  }
}

void StreamRunner::load(const QueuedCommand& command) {
  ring_.started = taken_ + 1;
  queue_.load_error.fill('\0');
  if (const auto kernel = table_.kernel(command.kernel); !kernel) {
    if (kernel.error().code != Code::kInvalidArgument) {
      die(kernel.error());
    }
    const std::string& reason = kernel.error().message;
    (reason.empty() ? "the back end refused it" : reason)
        .copy(queue_.load_error.data(), queue_.load_error.size() - 1);
  }
}

void StreamRunner::record(const QueuedCommand& command) {
  drain();
  queue_.event_nanoseconds[command.target % kMaxEvents] =
      Duration(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void StreamRunner::wait(const QueuedCommand& command) {
  drain();
  Ring& other = queue_.rings[command.target % kMaxStreams];
  idle_until(other.progress, [&] { return other.completed >= command.position; });
}

void StreamRunner::start_when_allowed() {
  // The supervisor sets `paused` and then reads `started`, so one of us sees the other.
  while (true) {
    ring_.started = taken_ + 1;
    if (queue_.paused == 0) {
      return;
    }
    ring_.started = taken_;
    idle_until(ring_.work, [this] { return queue_.paused == 0; });
  }
}

void StreamRunner::poll() {
  require(invoke(table_.backend().poll_stream, stream_, &unfinished_));
  ring_.completed = taken_ - unfinished_;
  ring_.progress.ring();
}

void StreamRunner::drain() {
  idle_until(ring_.work, [this] { return unfinished_ == 0; });
}

template <class Condition>
void StreamRunner::idle_until(Doorbell& bell, Condition ready) {
  const auto poll_and_check = [&] {
    if (unfinished_ != 0 && !ready()) {
      poll();
    }
    return ready();
  };
  if (spin_until(poll_and_check, kSpin)) {
    return;
  }
  while (!poll_and_check()) {
    bell.sleep_unless(ready, unfinished_ != 0 ? kPollPeriod : 1h);
  }
}

}  // namespace stoker::agent
