#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>

/// The launch queue: the memory that a client, its executor and the supervisor share, with one ring
/// of commands for each stream. A launch goes through it with no request to the agent:
///
/// 1. `Kernel::launch` checks the arguments and encodes a `QueuedCommand`.
/// 2. The client's `Submitter` writes that into the ring, raises `submitted`, and rings `work`.
/// 3. The executor's `StreamRunner` turns the segments and offsets into addresses, raises
///    `started`, and calls the back end.
/// 4. Once the device has finished, the runner raises `completed` and rings `progress`, which wakes
///    a client that is waiting.
/// 5. Meanwhile the supervisor's `Watchdog` reads the counts, and the executor is killed if a
///    command is overdue. When an executor ends for any reason, the supervisor sets `faulted`, and
///    the client sends `AgentRecover` to get the error and a new executor.
///
/// The initial state is all zeros. A kernel can overwrite any part of the queue, so the client and
/// the supervisor bound every value that they read.
namespace stoker::agent {

/// The version of this layout and of model_frame.h. The agent refuses a client with another.
inline constexpr uint32_t kQueueVersion = 3;
/// The most arguments of a launch. A struct counts as one for each 8 of its bytes.
inline constexpr uint32_t kMaxParameters = 32;
/// How many unfinished commands a stream can hold.
inline constexpr uint32_t kRingCapacity = 1024;
/// The most launches that go to the device as one graph. A longer graph is split.
inline constexpr uint32_t kMaxGraphNodes = 128;
inline constexpr uint32_t kMaxEvents = 4096;
/// Stream 0 only loads kernels, so that a load never waits behind a launch. Stream 1 is the default
/// stream, and the rest are handed out on request.
inline constexpr uint32_t kLoadStream = 0;
inline constexpr uint32_t kDefaultStream = 1;
inline constexpr uint32_t kMaxStreams = 18;

/// A futex that wakes threads in any process which maps it. Ringing costs one load while nobody
/// sleeps, and a sleeper can be killed without harm. The condition that a sleeper waits for must be
/// read and written with sequential consistency, and written before the ring.
class Doorbell {
 public:
  /// Returns at once if `ready()`, and otherwise sleeps until the next `ring` or for `limit`. It
  /// may return early, so call it in a loop.
  template <typename Condition>
  void sleep_unless(Condition ready, std::chrono::nanoseconds limit) {
    const uint32_t seen = word_.fetch_or(1) | 1U;
    if (!ready()) {
      sleep(seen, limit);
    }
  }

  void ring() {
    if ((word_.load() & 1U) != 0) {
      wake();
    }
  }

  /// Wakes the sleepers without first checking that there are any, so it works even if a stray
  /// write has cleared that flag.
  void wake();

 private:
  void sleep(uint32_t seen, std::chrono::nanoseconds limit);

  /// The lowest bit is set while a thread may be asleep. Each wake changes the other bits.
  std::atomic<uint32_t> word_;
};

/// Takes one turn of a busy wait that began at `start`, and returns false once the caller should
/// sleep instead. That is after `limit`, or almost at once if the thread's core is busy.
///
/// After the first microseconds each turn yields the core, which the awaited thread may need. On an
/// idle core that is the quickest way to wait. On a busy one it is the slowest, since it gives away
/// a whole time slice, whereas a sleeper that is woken runs at once.
bool keep_spinning(std::chrono::steady_clock::time_point start, std::chrono::nanoseconds limit);

/// Busy-waits until `ready()`. Returns false if `keep_spinning` did so first.
template <typename Condition>
bool spin_until(Condition ready, std::chrono::nanoseconds limit) {
  if (ready()) {
    return true;
  }
  const auto start = std::chrono::steady_clock::now();
  while (keep_spinning(start, limit)) {
    if (ready()) {
      return true;
    }
  }
  return false;
}

enum class Operation : uint32_t {  // NOLINT(performance-enum-size): part of the shared layout
  /// Launches `kernel`. The first launch of a graph has the number of the graph's launches in
  /// `target`, and the graph's key in `position`.
  kLaunch = 1,
  /// Loads `kernel`, and leaves the result in `LaunchQueue::load_error` and `load_limits`.
  kLoad = 2,
  /// Writes the time into `event_nanoseconds[target]`, once the earlier commands have ended.
  kRecord = 3,
  /// Waits until stream `target` has completed `position` commands.
  kWait = 4,
  /// Runs the `ModelStep` in `target` on the model `kernel`. See model_frame.h.
  kModel = 5,
};

/// One argument of a launch. A tensor is given by segment and offset, since each process maps a
/// segment at a different address.
struct QueuedArgument {
  /// A scalar's bits, or a tensor's byte offset in `segment`.
  uint64_t value;
  /// It is 0 for a scalar or a null pointer.
  uint64_t segment;
  /// The tensor's size in bytes.
  uint64_t extent;
  /// The handle of the tensor's buffer, which is used only to name it after a fault.
  uint64_t buffer;
};

struct QueuedCommand {
  Operation operation;
  /// The meanings of this and `position` depend on the operation.
  uint32_t target;
  uint64_t position;
  /// The handle of a kernel or a model.
  uint64_t kernel;
  /// It counts from when the command starts, and 0 means no limit.
  uint32_t timeout_ms;
  std::array<uint32_t, 3> grid;
  std::array<uint32_t, 3> block;
  uint32_t shared_bytes;
  uint32_t argument_count;
  std::array<QueuedArgument, kMaxParameters> arguments;

  /// The size up to the end of the last argument in use. Only that much needs to be copied.
  std::size_t used_bytes() const {
    return sizeof(QueuedCommand) - (kMaxParameters - argument_count) * sizeof(QueuedArgument);
  }
};

/// One stream's commands. The counts only grow. Command n, counted from 0, lies in
/// `commands[n % kRingCapacity]` until it has completed.
struct CommandRing {
  /// The client raises this count, and then rings `work`.
  alignas(64) std::atomic<uint64_t> submitted;
  alignas(64) Doorbell work;
  /// The executor raises this count and the next, and rings `progress` after raising `completed`.
  alignas(64) std::atomic<uint64_t> started;
  alignas(64) std::atomic<uint64_t> completed;
  alignas(64) Doorbell progress;
  /// The argument words of the latest launch, by which the supervisor relates a faulting address to
  /// an argument.
  alignas(64) std::array<uint64_t, kMaxParameters> passed;
  alignas(64) std::array<QueuedCommand, kRingCapacity> commands;
};

/// What one kernel allows, with the meanings of `StokerKernelLimits` in stoker/backend.h. All of it
/// is zero if only the device's limits apply.
struct KernelLimits {
  uint32_t block_threads;
  uint32_t shared_bytes;
  std::array<uint32_t, 3> block;
  uint32_t bound_pointers;
  uint64_t bound_alignment;
  uint64_t bound_bytes;
  std::array<char, 1024> signature;
};

struct LaunchQueue {
  /// The supervisor sets it once the executor has ended, and clears it when the client recovers.
  alignas(64) std::atomic<uint32_t> faulted;
  /// The supervisor sets it while another client holds the device. No launch starts meanwhile.
  std::atomic<uint32_t> paused;
  /// Why the latest load failed, or an empty string if it succeeded.
  std::array<char, 512> load_error;
  KernelLimits load_limits;
  /// The time that each event recorded. Only differences between them have a meaning.
  std::array<std::atomic<int64_t>, kMaxEvents> event_nanoseconds;
  std::array<CommandRing, kMaxStreams> rings;
};

static_assert(std::atomic<uint64_t>::is_always_lock_free);

}  // namespace stoker::agent
