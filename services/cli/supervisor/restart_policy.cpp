#include "services/cli/supervisor/restart_policy.h"

#include <algorithm>

namespace stoker::cli {
namespace {

/// A job that never shows a step, such as one without PyTorch, is taken to have got somewhere if it
/// ran for this long.
constexpr double kLongAttemptSeconds = 300;

}  // namespace

bool RestartPolicy::started_elsewhere(const AttemptProgress& progress) const {
  if (progress.knows_start) {
    return progress.resumed_from < furthest_->resumed_from ||
           progress.resumed_from > std::max(furthest_->last_step, furthest_->resumed_from);
  }
  // A script that resumes in its own way must not be given up for failing after fewer steps.
  return progress.starting_weights.empty() ||
         progress.starting_weights != furthest_->starting_weights;
}

bool RestartPolicy::got_further(const AttemptProgress& progress) const {
  if (progress.steps == 0) {
    // Heartbeats alone do not tell how far a job is, so it gets the benefit of the doubt.
    return !furthest_ && (progress.last_beat_at || progress.seconds.total() > kLongAttemptSeconds);
  }
  if (!furthest_ || started_elsewhere(progress)) {
    return true;
  }
  const bool has_same_start = progress.resumed_from == furthest_->resumed_from;
  return (has_same_start ? progress.steps > furthest_->steps
                         : progress.last_step > furthest_->last_step) ||
         progress.last_saved > std::max(furthest_->last_saved, progress.resumed_from);
}

bool RestartPolicy::would_restart(const AttemptProgress& progress) const {
  return has_restarts_left() && (got_further(progress) || stalls_ + 1 < kMostStalls);
}

Duration RestartPolicy::note_restart(const AttemptProgress& progress) {
  --restarts_left_;
  stalls_ = got_further(progress) ? 0 : stalls_ + 1;
  if (stalls_ == 0 && progress.steps > 0) {
    furthest_ = progress;
  }
  // A failure at the start often has a cause that passes, such as a port that is still taken.
  return stalls_ == 0 ? 0s : stalls_ == 1 ? 1s : 4s;
}

}  // namespace stoker::cli
