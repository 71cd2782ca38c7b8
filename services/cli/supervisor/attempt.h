#pragma once

#include <functional>
#include <optional>

#include "services/cli/supervisor/accounting.h"
#include "services/cli/supervisor/hang_watch.h"
#include "services/cli/supervisor/restart_policy.h"

namespace stoker::cli {

struct AttemptOutcome {
  /// What `stoker run` exits with, if this attempt is the last.
  ExitStatus status;
  /// It is absent if the attempt finished, or was stopped.
  std::optional<Failure> failure;
  bool was_stopped = false;
  bool will_restart = false;
  /// Whether it failed only because a standby was used, so that its restart is free.
  bool needs_cold_start = false;
  AttemptProgress progress;
};

/// Sees one attempt through, from just after its command has started until its processes are gone.
class Attempt {
 public:
  struct Options {
    /// Its time is counted from here.
    Instant began;
    bool keeps_standbys = false;
    /// Where the files of a hang go, in a folder with this in its name.
    Path hangs_folder;
    std::string label;
    /// Called about once a second, with whether the attempt hangs and is being left to.
    std::function<void(const AttemptProgress&, bool is_hung)> on_progress;
  };

  /// The first three must outlive this.
  Attempt(JobProcesses& processes, HangLimit& limit, const RestartPolicy& policy, Options options)
      : processes_(processes),
        limit_(limit),
        policy_(policy),
        options_(std::move(options)),
        watch_(processes, limit) {}

  AttemptOutcome run();

 private:
  AttemptProgress progress(std::optional<Instant> worked_until = {}) const;
  bool would_restart() const;
  bool launcher_restarts() const;
  bool was_preempted() const;
  bool needs_cold_start() const;
  void ask_for_recipes();
  /// Returns whether it did, which is once at most.
  bool tell_other_nodes(const Failure& crash);
  /// Each of these returns a failure if the attempt is to be ended for it.
  std::optional<Failure> end_for_cold_start();
  std::optional<Failure> check_for_crash();
  std::optional<Failure> check_for_hang();
  Failure investigate_hang(bool is_doomed);
  void prefer_cause_elsewhere(Failure& failure);

  JobProcesses& processes_;
  HangLimit& limit_;
  const RestartPolicy& policy_;
  const Options options_;
  HangWatch watch_;
  bool is_hung_ = false;
  bool has_posted_crash_ = false;
  bool has_dismissed_old_standbys_ = false;
};

}  // namespace stoker::cli
