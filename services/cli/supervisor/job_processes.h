#pragma once

#include <optional>
#include <set>

#include "services/cli/foreground.h"
#include "services/cli/supervisor/member.h"
#include "services/cli/supervisor/oom_watch.h"
#include "services/cli/supervisor/process_table.h"
#include "services/cli/supervisor/standby_pool.h"
#include "services/cli/supervisor/witness.h"

namespace stoker::cli {

/// Owns every process of a job, through all its attempts. It starts the command, passes signals on,
/// hears from the processes that attach, and ends them. Not thread-safe.
class JobProcesses {
 public:
  /// `foreground` must outlive this.
  explicit JobProcesses(Foreground& foreground) : foreground_(foreground) {}

  /// Gets ready to run a job, and adds the variable by which its processes attach.
  Status open(Environment& environment);
  /// Begins an attempt, and forgets the members of the last.
  Status start(const Command& command);
  /// Waits until something happens or the deadline passes, and deals with it. It also does what is
  /// due each second, so call it at least that often.
  void handle_events(Deadline deadline);
  /// Handles events until the condition holds or the deadline passes, and returns the condition.
  bool wait_until(const std::function<bool()>& condition, Deadline deadline);

  /// Returns the job's live processes. A promoted standby is in the place of its stand-in.
  ProcessTable table() const;
  Members& members() { return members_; }
  StandbyPool& standbys() { return standbys_; }
  OomWatch& oom_watch() { return oom_watch_; }
  /// Returns the process that runs the command, as `table` has it.
  pid_t command_pid() const;
  /// It is absent while the command runs.
  std::optional<ExitStatus> command_status() const { return command_status_; }

  bool told_to_stop() const { return stop_signals_ > 0; }
  /// Whether this signal has come during the attempt.
  bool has_had(int signal) const { return signals_had_.contains(signal); }

  /// Waits for the processes that are still acting on a signal to stop, such as a trainer that is
  /// saving behind a shell that has died. Another such signal ends the wait.
  void let_signalled_finish();
  void kill(Member& member);
  /// Ends every process of the attempt, and returns when all are gone. Ranks are killed, since a
  /// handler that began to save could be cut off. The others get SIGTERM and a few seconds first.
  void end_attempt();

 private:
  struct Newcomer {
    pid_t pid = 0;
    Fd socket;
  };
  /// A signal that has come, for the whole job or for one promoted standby.
  struct PendingSignal {
    int number = 0;
    Instant at;
    pid_t only_for = 0;
  };

  ProcessTable raw_table() const;
  void accept_newcomers();
  void hear_newcomer(Newcomer& newcomer);
  void hear_member(Member& member);
  void reap();
  void queue_signal(int number, pid_t only_for);
  void pass_on(const PendingSignal& signal);
  void do_chores();

  Foreground& foreground_;
  // The children are declared after the witnesses, so that they are killed before the witnesses'
  // connections close.
  std::optional<Witness> group_witness_;
  std::optional<Witness> outside_witness_;
  Children children_;
  StandbyPool standbys_{children_};
  OomWatch oom_watch_;
  Fd listener_;
  Fd child_events_;
  std::list<Newcomer> newcomers_;
  Members members_;
  Deadline next_chores_ = Deadline::after(0s);

  pid_t command_ = 0;
  std::optional<ExitStatus> command_status_;
  std::vector<PendingSignal> pending_signals_;
  std::set<int> signals_had_;
  int stop_signals_ = 0;
  std::set<pid_t> signalled_;  ///< Those that have had a signal to stop.
};

}  // namespace stoker::cli
