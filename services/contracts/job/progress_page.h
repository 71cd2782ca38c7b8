#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "common/clock.h"

namespace stoker::job {

/// What a process may be doing instead of training.
enum class Phase : std::uint8_t { kRestoring, kCompiling, kSaving };
inline constexpr std::size_t kPhases = 3;

/// Stands for a step that is not known.
inline constexpr std::int64_t kNoStep = -1;

/// The real-time signals, counted from SIGRTMIN, by which `stoker run` has a thread note its
/// program counter, and has Python write its stacks.
inline constexpr int kSampleSignalOffset = 9;
inline constexpr int kStackSignalOffset = 10;

/// The shared memory in which one process of a job notes its progress. `stoker run` reads it, also
/// after the process has died. Times are in nanoseconds of the monotonic clock, where 0 is never.
struct ProgressPage {
  using Number = std::atomic<std::int64_t>;

  struct PhaseTimes {
    Number spent = 0;
    Number spent_before_first_beat = 0;
    Number began_at = 0;  ///< It is 0 outside the phase.
  };

  /// A beat is a finished step or a heartbeat.
  Number first_beat_at = 0;
  Number last_beat_at = 0;
  /// How many steps this process has finished, and the thread that finished the last.
  Number steps = 0;
  Number training_thread = 0;
  /// The shortest time from one step to the next, or 0 before the second.
  Number shortest_step = 0;

  /// These three are in the job's own numbers for its steps, where it has told them.
  Number resumed_from = kNoStep;
  Number last_step = kNoStep;
  Number last_saved = kNoStep;
  Number last_step_at = 0;
  /// Whether `resumed_from` is a fact, even if the fact is that there was no checkpoint.
  std::atomic<bool> knows_start = false;

  std::array<PhaseTimes, kPhases> phases;

  /// Grows when Python's main thread is seen to run, which is looked for only between beats.
  Number python_runs = 0;
  /// Where a thread was when it got the sample signal, and whether that was in `sched_yield`.
  std::atomic<std::uintptr_t> sampled_address = 0;
  std::atomic<bool> sampled_in_yield = false;
};

inline std::int64_t page_time(Instant instant) { return instant.time_since_epoch().count(); }
inline Instant from_page_time(std::int64_t time) { return Instant(Duration(time)); }

}  // namespace stoker::job
