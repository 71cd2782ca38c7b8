#pragma once

#include <array>
#include <span>
#include <string_view>

#include "services/contracts/job/job_record.h"

namespace stoker::job {

/// The names that reports, records and metrics use, in the order of `Cause`.
inline constexpr auto kCauseNames = std::to_array<std::string_view>(
    {"finished", "exit", "signal", "out_of_memory", "hang", "stopped"});

inline std::string_view name_of(Cause cause) {
  return kCauseNames.at(static_cast<std::size_t>(cause));
}

/// Whether an attempt that ended this way went wrong, as opposed to finishing or being told to
/// stop.
inline bool is_failure(Cause cause) {
  return cause != Cause::kFinished && cause != Cause::kStopped;
}

/// One of the parts of `TimeSpent`.
struct TimePart {
  std::string_view name;
  double TimeSpent::* seconds;
};

inline constexpr auto kTimeParts = std::to_array<TimePart>({
    {"starting", &TimeSpent::starting},
    {"restoring", &TimeSpent::restoring},
    {"compiling", &TimeSpent::compiling},
    {"training", &TimeSpent::training},
    {"saving", &TimeSpent::saving},
    {"repeating", &TimeSpent::repeating},
    {"detecting", &TimeSpent::detecting},
});

/// The sums over some of a job's attempts.
struct AttemptTotals {
  std::uint64_t attempts = 0;
  /// How many of them ended for each cause, in the order of `Cause`.
  std::array<std::uint64_t, kCauseNames.size()> by_cause{};
  TimeSpent seconds;
  double seconds_lost = 0;
  /// The last step of the newest attempt that finished one.
  std::optional<std::int64_t> last_step;

  /// Adds attempts that came after those added so far.
  void add(std::span<const AttemptRecord> later);
  std::uint64_t restarts() const { return attempts == 0 ? 0 : attempts - 1; }
  std::uint64_t failures() const;
  /// Returns the training seconds over all seconds, or nothing if no step was seen.
  std::optional<double> goodput() const;
};

}  // namespace stoker::job
