#pragma once

#include <optional>

#include "services/cli/supervisor/accounting.h"

namespace stoker::cli {

/// Decides whether a failed attempt is followed by another, and how soon.
class RestartPolicy {
 public:
  /// After this many attempts in a row that get no further, a job is given up.
  static constexpr int kMostStalls = 3;

  explicit RestartPolicy(int restarts) : restarts_left_(restarts) {}

  bool has_restarts_left() const { return restarts_left_ > 0; }
  /// Whether an attempt that failed now, having got so far, would be followed by another.
  bool would_restart(const AttemptProgress& progress) const;
  /// Takes note of a failed attempt that is to be restarted, and returns how long to wait first.
  Duration note_restart(const AttemptProgress& progress);

 private:
  bool got_further(const AttemptProgress& progress) const;
  /// Whether it began outside the steps that the furthest attempt covered, as after a rewind.
  bool started_elsewhere(const AttemptProgress& progress) const;

  int restarts_left_;
  int stalls_ = 0;
  /// The last attempt that took a step and got further than those before it.
  std::optional<AttemptProgress> furthest_;
};

}  // namespace stoker::cli
