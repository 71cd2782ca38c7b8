#pragma once

#include <optional>
#include <string>

#include "services/cli/supervisor/member.h"
#include "services/contracts/job/job_record.h"

namespace stoker::cli {

/// How far one attempt got and where its time went, by this node's lowest rank.
struct AttemptProgress {
  std::int64_t steps = 0;
  std::optional<std::int64_t> resumed_from;
  std::optional<std::int64_t> last_step;
  std::optional<std::int64_t> last_saved;
  /// Whether `resumed_from` is a fact. If not, `starting_weights` is the only clue to its start.
  bool knows_start = false;
  std::string starting_weights;
  bool all_from_standby = false;
  std::optional<Instant> last_beat_at;

  /// All its training is counted as kept, since only the next attempt shows what was not.
  job::TimeSpent seconds;
  /// The part of `seconds.training` that came after `last_step`.
  double unfinished_seconds = 0;
};

/// Measures an attempt that began at `began`, worked until `worked_until`, and has lasted to `now`.
AttemptProgress measure_progress(const Members& members, Instant began, Instant worked_until,
                                 Instant now);

/// Returns how many of a failed attempt's seconds of training a later one has to repeat.
double seconds_to_repeat(const AttemptProgress& failed, const AttemptProgress& later);

}  // namespace stoker::cli
