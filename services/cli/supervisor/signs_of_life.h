#pragma once

#include <map>
#include <set>
#include <vector>

#include "services/cli/supervisor/member.h"
#include "services/cli/supervisor/process_table.h"
#include "services/cli/supervisor/tcp_traffic.h"

namespace stoker::cli {

/// Tells whether a job that is taking no steps is doing anything else, by comparing each look at
/// its processes with the last. To kill a healthy job is the worse error, so doubt counts as life.
///
/// A rank lives while it runs Python, computes, sleeps for a set time or waits for Stoker. If it
/// does none of that, it is either waiting for its peers or its device, or else for something of
/// its own, such as data or an upload. Only in the second case does the work of the job's other
/// threads and processes count, so a busy logger does not hide a stuck collective.
class SignsOfLife {
 public:
  /// Returns whether there has been a sign since the last look, and false at the first.
  /// `may_interrupt` lets it send signals to threads that might be spinning on a device.
  bool look(const std::vector<Member*>& ranks, const ProcessTable& job, bool may_interrupt);
  /// Forgets the last look, once the job has taken a step.
  void reset() { *this = {}; }

  /// Whether the rank was waiting for its peers or its device at the last look.
  bool was_waiting(pid_t rank) const { return waiting_.contains(rank); }

 private:
  struct ThreadUsage {
    Duration cpu{};
    std::uint64_t wakeups = 0;
    Instant began_at;
    /// Its system call's number and arguments. It is empty for a thread that is running.
    std::vector<std::uint64_t> call;
  };
  struct Usage {
    Duration cpu{};
    std::uint64_t io = 0;
    std::int64_t python_runs = 0;
    std::int64_t time_in_phases = 0;
    std::map<pid_t, ThreadUsage> threads;
  };
  enum class Verdict : std::uint8_t { kAlive, kStopped, kWaitsForPeers, kWaitsAlone };

  void measure(const std::vector<Member*>& ranks, const ProcessTable& job);
  Verdict judge(const Member& rank, const ProcessInfo& process, bool any_is_stopped,
                bool may_interrupt);
  Verdict judge_threads(const Member& rank, bool may_interrupt);
  /// A thread that began after `new_after` is taken to have been started for the work in hand.
  bool is_helping(const ProcessInfo& process, bool is_rank, bool is_torchrun, Instant new_after);
  bool is_busy(Duration cpu) const;
  bool moves_data(pid_t pid, double bytes_per_second);

  std::map<pid_t, Usage> before_;
  std::map<pid_t, Usage> now_;
  TcpTraffic traffic_;
  Instant measured_at_;
  Duration interval_{};
  std::set<pid_t> waiting_;
  std::set<pid_t> spinning_;  ///< The ranks whose training thread was last found to spin.
};

}  // namespace stoker::cli
