#pragma once

#include <deque>

#include "checkpoint_stager/session/rank_session.h"

namespace stoker::checkpoint {

/// Logs the ranks that come and go. A process may open a session for each lone file that it saves,
/// so of those sessions only its first arrival and its own end are logged. Not thread-safe.
class JobLog {
 public:
  void note_arrival(const WriterOptions& writer, pid_t process);
  static void note_departure(const RankSession& session, RankSession::Ending ending);

 private:
  /// The latest processes that arrived to save lone files.
  std::deque<pid_t> announced_;
};

}  // namespace stoker::checkpoint
