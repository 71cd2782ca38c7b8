#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>

/// The memory that a client, its executor and the supervisor share. The client appends commands,
/// the executor runs them, and the supervisor watches the clock and reports the executor's death.
/// All zeros is the initial state. Kernels can overwrite any of it, so the client and the
/// supervisor bound every value that they read.
namespace stoker::agent {

inline constexpr uint32_t kQueueVersion = 2;
inline constexpr uint32_t kMaxParameters = 32;
inline constexpr uint32_t kRingSlots = 1024;
/// A longer graph goes to the device in pieces.
inline constexpr uint32_t kMaxGraphNodes = 128;
inline constexpr uint32_t kMaxEvents = 4096;
/// Stream 0 loads kernels, so that loading waits for no launch. Stream 1 is the default one.
inline constexpr uint32_t kLoadStream = 0;
inline constexpr uint32_t kDefaultStream = 1;
inline constexpr uint32_t kMaxStreams = 18;

/// Wakes threads of any process. Ringing costs one load when nobody sleeps, and a sleeper may be
/// killed without harm. Conditions must be read and written with sequential consistency.
class Doorbell {
 public:
  /// Sleeps until the next `ring` or for `limit`, unless `ready()`. May return early.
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

  /// Rings even if the record of sleepers was overwritten.
  void wake();

 private:
  void sleep(uint32_t seen, std::chrono::nanoseconds limit);

  std::atomic<uint32_t> word_;  // Odd while someone may be asleep.
};

/// Burns a moment of a wait that began at `start`; false once `limit` has passed. It offers the
/// core to other threads after the first microseconds, since the awaited one may need it.
bool keep_spinning(std::chrono::steady_clock::time_point start, std::chrono::nanoseconds limit);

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
  /// The first of a graph's launches has their number in `target`, and its key in `position`.
  kLaunch = 1,
  kLoad = 2,    ///< Loads `kernel`, and leaves any refusal in `LaunchQueue::load_error`.
  kRecord = 3,  ///< Writes the time into event slot `target` once earlier commands have ended.
  kWait = 4,    ///< Waits until stream `target` has completed `position` commands.
  kModel = 5,   ///< Takes model `kernel` through the `ModelStep` in `target`; see model_frame.h.
};

struct QueuedArgument {
  uint64_t value;    ///< A scalar's bits, or an offset into `segment`.
  uint64_t segment;  ///< 0 for a scalar or a null pointer.
  uint64_t extent;   ///< The tensor's size in bytes.
  uint64_t buffer;   ///< Its handle, by which a fault's report names it.
};

struct QueuedCommand {
  Operation operation;
  uint32_t target;
  uint64_t position;
  uint64_t kernel;
  uint32_t timeout_ms;  ///< 0 for none.
  std::array<uint32_t, 3> grid;
  std::array<uint32_t, 3> block;
  uint32_t shared_bytes;
  uint32_t argument_count;
  std::array<QueuedArgument, kMaxParameters> arguments;

  /// The bytes up to the end of the last argument.
  std::size_t used_bytes() const {
    return sizeof(QueuedCommand) - (kMaxParameters - argument_count) * sizeof(QueuedArgument);
  }
};

/// One stream. Command n, counted from 0, lies in slot n % kRingSlots until it has completed.
struct Ring {
  alignas(64) std::atomic<uint64_t> submitted;
  alignas(64) Doorbell work;
  alignas(64) std::atomic<uint64_t> started;
  alignas(64) std::atomic<uint64_t> completed;
  alignas(64) Doorbell progress;
  /// The words passed to the latest launch, which relate a faulting address to an argument.
  alignas(64) std::array<uint64_t, kMaxParameters> passed;
  alignas(64) std::array<QueuedCommand, kRingSlots> slots;
};

/// What one kernel allows, as in `StokerKernelLimits`. All zero if that is whatever its device
/// does.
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
  /// Set by the supervisor once the executor is gone, and cleared when the client recovers.
  alignas(64) std::atomic<uint32_t> faulted;
  /// Set by the supervisor while another client holds the device. No launch starts meanwhile.
  std::atomic<uint32_t> paused;
  std::array<char, 512> load_error;
  KernelLimits load_limits;
  std::array<std::atomic<int64_t>, kMaxEvents> event_nanoseconds;
  std::array<Ring, kMaxStreams> rings;
};

static_assert(std::atomic<uint64_t>::is_always_lock_free);

}  // namespace stoker::agent
