#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/clock.h"

/// What `stoker run` knows of one job: its attempts, why each ended, and where the time went.
namespace stoker::job {

/// Why an attempt ended. `kStopped` means by a signal to `stoker run`.
enum class Cause : std::uint8_t { kFinished, kExit, kSignal, kOutOfMemory, kHang, kStopped };

/// Where an attempt's time went, in seconds and in about this order. The parts add up to the time
/// from the end of the attempt before it to its own end.
struct TimeSpent {
  /// Backing off, starting processes and all else before the first step that no other part counts.
  double starting = 0;
  double restoring = 0;
  double compiling = 0;
  /// Steps whose results were kept, and what the script did between and after them.
  double training = 0;
  /// How long saves held up the training.
  double saving = 0;
  /// Steps whose results were lost with this attempt, so that the next had to repeat them.
  double repeating = 0;
  /// From the failure until all the attempt's processes were gone.
  double detecting = 0;

  double total() const {
    return starting + restoring + compiling + training + saving + repeating + detecting;
  }
};

/// One run of the job's command.
struct AttemptRecord {
  WallTime began;
  /// Absent while the attempt runs.
  std::optional<Cause> cause;
  /// The first rank at fault, if one is known.
  std::optional<int> rank;
  /// How it ended, in a few words, such as "SIGKILL (Killed)" or "no sign of life for 60 s".
  std::string ending;
  /// The last exception of the rank at fault, such as "ValueError: bad batch". It is the job's own
  /// text, of at most 1 KiB, and may hold any byte.
  std::string exception;
  std::optional<std::int64_t> resumed_from;
  /// Absent until it has finished a step.
  std::optional<std::int64_t> last_step;
  /// Whether all its ranks started from a standby.
  bool standby = false;
  TimeSpent seconds;
  /// What its failure cost: its own `detecting` and `repeating`, and what the next attempt spent on
  /// starting, restoring and compiling. It is zero for an attempt that did not fail.
  double seconds_lost = 0;
};

struct JobRecord {
  /// Random hexadecimal digits, which the job's processes see as STOKER_RUN_ID.
  std::string id;
  /// From `--name`, or else the name of the script. Several jobs may have the same one.
  std::string name;
  uid_t user = 0;
  /// The process of `stoker run`.
  pid_t pid = 0;
  std::vector<std::string> command;
  WallTime began;
  /// When a rank last finished a step.
  std::optional<WallTime> last_step_at;
  /// Whether it hangs now, and is left running because it has no restart left.
  bool is_hung = false;
  /// Absent until `stoker run` ends, and for good if that was killed.
  std::optional<int> exit_status;
  /// Why it was not restarted though it had restarts left. Empty otherwise.
  std::string gave_up;
  /// Oldest first. A job may have up to a million.
  std::vector<AttemptRecord> attempts;
};

}  // namespace stoker::job
