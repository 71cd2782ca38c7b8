#include "device_agent/executor/stream_runner.h"

#include <algorithm>
#include <thread>
#include <vector>

#include "device_agent/executor/fatal_errors.h"
#include "device_agent/executor/model_heap.h"
#include "device_agent/executor/redzones.h"

namespace stoker::agent {
namespace {

/// How long a stream spins before it sleeps. Waking a sleeper costs about 50 us, and this is long
/// enough to catch a client's next launch even if some Python runs in between.
constexpr Duration kSpin = 2ms;
/// How often a busy device is polled once the stream has stopped spinning.
constexpr Duration kPollPeriod = 50us;
/// While more commands are waiting in the ring, a busy device is polled only once in this many.
constexpr uint64_t kPollStride = 16;
/// The most launches that a stream leaves unfinished on the device. With more, the driver might
/// block inside a launch call. Polling would then stop, and the watchdog would blame a kernel that
/// had already finished.
constexpr uint32_t kMostUnfinished = 3 * kMaxGraphNodes;
/// How long to wait for the client to queue the rest of a graph before launching its nodes singly.
constexpr Duration kGraphWait = 2ms;

[[noreturn]] void die_of_overwritten_queue() {
  die(fail(Code::kKernelFault, "a stray write damaged the launch queue"));
}

}  // namespace

StreamRunner::StreamRunner(LaunchQueue& queue, uint32_t index, ResourceTable& table,
                           ModelTable& models)
    : queue_(queue),
      ring_(queue.rings.at(index)),
      index_(index),
      table_(table),
      models_(models),
      taken_(ring_.completed) {}

void StreamRunner::run() {
  set_current_stream(index_);
  require(invoke(table_.backend().create_stream, table_.device(), &stream_));
  while (true) {
    if (holds_heap_ && unfinished_ == 0) {
      release_heap_when_idle();
    }
    idle_until(ring_.work, [this] { return ring_.submitted != taken_; });
    if (ring_.submitted - taken_ > kRingCapacity) {
      die_of_overwritten_queue();
    }
    uint32_t count = 1;
    switch (const QueuedCommand& command = ring_.commands[taken_ % kRingCapacity];
            command.operation) {
      case Operation::kLaunch:
        count = launch(command);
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
      case Operation::kModel:
        step_model(command);
        break;
      default:
        die_of_overwritten_queue();
    }
    taken_ += count;
    if (unfinished_ == 0 || ring_.submitted == taken_ || count > 1 || taken_ % kPollStride == 0) {
      poll();
    }
  }
}

uint32_t StreamRunner::launch(const QueuedCommand& command) {
  idle_until(ring_.work, [this] { return unfinished_ < kMostUnfinished; });
  if (const uint32_t nodes = command.target; nodes > 1 && launch_graph(command.position, nodes)) {
    return nodes;
  }
  launch_one(command);
  return 1;
}

void StreamRunner::launch_one(const QueuedCommand& command) {
  StokerKernel* const kernel = kernel_of(command);
  Words extents;
  Guarded guarded{};
  const StokerLaunch launch = resolve(command, ring_.passed, extents, guarded);
  start_when_allowed(1);
  for (const ResourceTable::Segment* segment : guarded) {
    if (segment != nullptr) {
      fill_redzones(table_, *segment);
    }
  }
  require(invoke(table_.backend().launch, stream_, kernel, &launch));

  for (uint32_t i = 0; i < guarded.size(); ++i) {
    if (guarded[i] != nullptr) {
      // Wait for the launch without `drain`, which would tell the client that it had succeeded
      // before the redzones were checked.
      for (uint32_t running = 1; running != 0; std::this_thread::yield()) {
        require(invoke(table_.backend().poll_stream, stream_, &running));
      }
      check_redzones(table_, *guarded[i], i);
    }
  }
}

bool StreamRunner::launch_graph(uint64_t key, uint32_t count) {
  if (table_.backend().launch_graph == nullptr || count > kMaxGraphNodes ||
      !await_commands(count, kGraphWait)) {
    return false;
  }
  struct Node {
    Words arguments;
    Words extents;
    StokerLaunch launch;
  };
  const auto nodes = std::make_unique_for_overwrite<Node[]>(count);
  std::vector<StokerKernel*> kernels(count);
  std::vector<const StokerLaunch*> launches(count);
  for (uint32_t i = 0; i < count; ++i) {
    const QueuedCommand& command = ring_.commands[(taken_ + i) % kRingCapacity];
    // Another thread of the client may have queued a command between the graph's nodes.
    if (command.operation != Operation::kLaunch ||
        command.timeout_ms != ring_.commands[taken_ % kRingCapacity].timeout_ms) {
      return false;
    }
    Guarded guarded{};
    nodes[i].launch = resolve(command, nodes[i].arguments, nodes[i].extents, guarded);
    if (guarded != Guarded{}) {
      return false;
    }
    kernels[i] = kernel_of(command);
    launches[i] = &nodes[i].launch;
  }
  start_when_allowed(count);
  const StokerGraph graph{sizeof graph, key, count, kernels.data(), launches.data()};
  require(invoke(table_.backend().launch_graph, stream_, &graph));
  return true;
}

StokerKernel* StreamRunner::kernel_of(const QueuedCommand& command) {
  if (unfinished_ != 0 && !table_.is_loaded(command.kernel)) {
    // The driver may wait for earlier launches inside the load, during which this thread could not
    // publish their completion. So wait for them here, where it can.
    drain();
  }
  const Result<StokerKernel*> kernel = table_.kernel(command.kernel);
  if (!kernel) {
    die(kernel.error());
  }
  return *kernel;
}

const ResourceTable::Segment& StreamRunner::segment_of(const QueuedArgument& argument) {
  if (const ResourceTable::Segment* segment = table_.find_segment(argument.segment)) {
    return *segment;
  }
  // The control thread may be stuck on an earlier message until a running kernel ends. Keep polling
  // the device meanwhile, so that the launches that do finish are published.
  idle_until(ring_.work,
             [&] { return unfinished_ == 0 || table_.find_segment(argument.segment) != nullptr; });
  return table_.segment(argument.segment);
}

StokerLaunch StreamRunner::resolve(const QueuedCommand& command, Words& arguments, Words& extents,
                                   Guarded& guarded) {
  const uint32_t count = std::min(command.argument_count, kMaxParameters);
  for (uint32_t i = 0; i < count; ++i) {
    const QueuedArgument& argument = command.arguments[i];
    arguments[i] = argument.value;
    extents[i] = argument.extent;
    if (argument.segment != 0) {
      const ResourceTable::Segment& segment = segment_of(argument);
      arguments[i] += segment.address;
      guarded[i] = segment.guarded ? &segment : nullptr;
    }
  }
  const auto& [grid, block] = std::tie(command.grid, command.block);
  return {.struct_size = sizeof(StokerLaunch),
          .arguments = arguments.data(),
          .extents = extents.data(),
          .grid = {grid[0], grid[1], grid[2]},
          .block = {block[0], block[1], block[2]},
          .shared_bytes = command.shared_bytes,
          .flags = guarded != Guarded{} ? STOKER_LAUNCH_GUARDED : 0};
}

void StreamRunner::load(const QueuedCommand& command) {
  // A load is not held back by a pause, so it starts without `start_when_allowed`.
  ring_.started = taken_ + 1;
  queue_.load_error.fill('\0');
  StokerKernelLimits limits{.struct_size = sizeof limits};
  if (const auto kernel = table_.kernel(command.kernel); !kernel) {
    if (kernel.error().code != Code::kInvalidArgument) {
      die(kernel.error());
    }
    const std::string& reason = kernel.error().message;
    (reason.empty() ? "the back end refused it" : reason)
        .copy(queue_.load_error.data(), queue_.load_error.size() - 1);
  } else if (table_.backend().describe_kernel != nullptr) {
    table_.backend().describe_kernel(*kernel, &limits);
  }
  queue_.load_limits = {limits.max_block_threads,       limits.max_shared_bytes,
                        std::to_array(limits.block),    limits.bound_pointers,
                        limits.bound_alignment,         limits.max_bound_bytes,
                        std::to_array(limits.signature)};
}

void StreamRunner::step_model(const QueuedCommand& command) {
  drain();
  start_when_allowed(1);
  require(models_.perform(command, outputs_));
  holds_heap_ = true;
}

void StreamRunner::release_heap_when_idle() {
  while (holds_heap_ && !await_commands(1, kHeapKeptFor)) {
    holds_heap_ = !models_.release_heap();
  }
}

bool StreamRunner::await_commands(uint32_t count, Duration limit) {
  const auto queued = [&] { return ring_.submitted - taken_ >= count; };
  const Deadline deadline = Deadline::after(limit);
  if (!spin_until(queued, kSpin)) {
    while (!queued() && !deadline.expired()) {
      ring_.work.sleep_unless(queued, deadline.remaining());
    }
  }
  return queued();
}

void StreamRunner::record(const QueuedCommand& command) {
  std::atomic<int64_t>& time = queue_.event_nanoseconds[command.target % kMaxEvents];
  if (table_.backend().mark_time != nullptr) {
    idle_until(ring_.work, [this] { return unfinished_ < kMostUnfinished; });
    require(invoke(table_.backend().mark_time, stream_, reinterpret_cast<int64_t*>(&time)));
    return;
  }
  drain();
  time = Duration(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void StreamRunner::wait(const QueuedCommand& command) {
  drain();
  CommandRing& other = queue_.rings[command.target % kMaxStreams];
  idle_until(other.progress, [&] { return other.completed >= command.position; });
}

void StreamRunner::start_when_allowed(uint32_t count) {
  // This thread writes `started` and then reads `paused`, while the supervisor writes `paused` and
  // then reads `started`. So at least one sees the other's write, and no launch starts unnoticed.
  while (true) {
    ring_.started = taken_ + count;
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
