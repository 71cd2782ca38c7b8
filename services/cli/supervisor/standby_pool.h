#pragma once

#include <list>
#include <map>
#include <set>
#include <string>

#include "services/cli/supervisor/children.h"
#include "services/cli/supervisor/event_set.h"
#include "services/cli/supervisor/member.h"

namespace stoker::cli {

/// The job's standbys: interpreters that have imported its libraries, each waiting to take the
/// place of one process when that is started again. python/stoker/_job/standby/ is their side.
///
/// A new Python process claims its standby before it runs any of the script. If the standby finds
/// that it can behave as that process would, it is promoted. The new process then only stands in
/// for it, so that the launcher has a child to signal and to wait for.
///
/// A standby is started once its process is stepping, or at once when its predecessor is promoted.
/// A job that is starting leaves most cores idle, and one that is stepping may leave none.
class StandbyPool {
 public:
  explicit StandbyPool(Children& children) : children_(children) {}

  /// Starts a standby for `member` from its recipe, unless there is one or memory is short.
  void prepare(const Member& member, const std::string& key, Fd recipe);
  /// Says that an attempt is beginning, and whether it could be followed by another.
  void begin_attempt(bool may_restart);
  /// Takes over the connection of a new process, which is closed if it is to start cold.
  void claim(const std::string& key, pid_t claimant, Fd connection);
  /// Ends the standbys that are waiting.
  void dismiss_waiting();
  /// Ends the waiting standbys that were started before this time.
  void dismiss_older_than(Instant time);
  /// Ends waiting standbys if memory has become short, and overdue claims. Call it each second.
  void tend();

  void add_events(EventSet& events);
  /// Takes note of a child's end. Returns true if that was a standby that died while it waited.
  bool note_end(pid_t pid, ExitStatus status);

  /// Returns the pids of those that are not promoted, and so are no part of the job.
  std::set<pid_t> unpromoted() const;
  /// Maps the pid of each stand-in to that of its standby.
  std::map<pid_t, pid_t> stand_ins() const;
  /// Returns and forgets the signals that stand-ins have had, each with the standby that it is for.
  std::vector<std::pair<pid_t, int>> take_signals() { return std::exchange(signals_, {}); }

 private:
  /// What a standby is started from.
  struct Origin {
    std::string key;
    std::string executable;
    Fd recipe;
    /// If it is for a loader's worker, that worker. Workers of several ranks may share a key.
    pid_t worker = 0;
  };

  struct Standby {
    enum class State : std::uint8_t { kWaiting, kClaimed, kPromoted, kDismissed };

    Origin origin;
    /// Whether it was started from the recipe of a standby that had just been promoted.
    bool is_successor = false;
    pid_t pid = 0;
    Fd control;
    State state = State::kWaiting;
    Instant since;  ///< When it came to be in that state.
    bool is_idle_priority = false;
    pid_t stand_in = 0;
    Fd stand_in_connection;
  };

  void start(Origin origin, bool is_successor);
  static void dismiss(Standby& standby);
  static void give_up_claim(Standby& standby, std::string_view why);
  void hear_standby(Standby& standby);
  void hear_stand_in(Standby& standby);

  Children& children_;
  std::list<Standby> standbys_;
  std::vector<std::pair<pid_t, int>> signals_;
  Instant attempt_began_;
  bool may_restart_ = false;
  bool has_told_of_memory_ = false;
};

}  // namespace stoker::cli
