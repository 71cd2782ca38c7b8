#include "services/cli/supervisor/signs_of_life.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>

#include "services/cli/supervisor/device_wait.h"

namespace stoker::cli {
namespace {

/// Idle threads that poll, such as gloo's and torchrun's, use about 1% of a core.
constexpr double kBusyShare = 0.05;
/// In bytes a second. The first is above what keep-alive messages come to. The second is what a
/// large collective must carry to count as moving.
constexpr double kTrickle = 512;
constexpr double kBulk = 256 * 1024;
/// The kernel rounds the time at which a thread began down to this.
constexpr Duration kClockTick = 10ms;

std::vector<std::uint64_t> system_call_of(pid_t pid, pid_t thread) {
  std::istringstream words(read_proc(pid, fmt::format("task/{}/syscall", thread)));
  std::vector<std::uint64_t> call;
  for (std::string word; words >> word && word != "running";) {
    call.push_back(std::strtoull(word.c_str(), nullptr, 0));
  }
  // Where ptrace is forbidden, so is that file. The kernel still names the function that waits.
  if (call.empty() && read_proc(pid, fmt::format("task/{}/wchan", thread)).ends_with("nanosleep")) {
    return {SYS_nanosleep, 0};
  }
  return call;
}

std::uint64_t bytes_moved(const std::string& io) {
  return number_after(io, "rchar:") + number_after(io, "wchar:") + number_after(io, "read_bytes:") +
         number_after(io, "write_bytes:");
}

bool is_timed_sleep(const std::vector<std::uint64_t>& call) {
  // Before 3.11, Python sleeps by calling select with no descriptor.
  return call.size() > 1 && (call[0] == SYS_nanosleep || call[0] == SYS_clock_nanosleep ||
                             ((call[0] == SYS_select || call[0] == SYS_pselect6) && call[1] == 0));
}

/// This is how asyncio sleeps.
bool is_timed_epoll(const std::vector<std::uint64_t>& call) {
  return call.size() > 4 && (call[0] == SYS_epoll_wait || call[0] == SYS_epoll_pwait) &&
         static_cast<int>(call[4]) > 0;
}

/// Whether it waits for a descriptor or a lock, with a timeout. Idle threads do that too.
bool is_timed_wait(const std::vector<std::uint64_t>& call) {
  return is_timed_epoll(call) ||
         (call.size() > 5 &&
          ((call[0] == SYS_poll && static_cast<int>(call[3]) > 0) ||
           (call[0] == SYS_ppoll && call[3] != 0) || (call[0] == SYS_futex && call[4] != 0) ||
           ((call[0] == SYS_select || call[0] == SYS_pselect6) && call[5] != 0)));
}

/// A restart would not help a job that waits for its user's input, or for a reader of its output.
bool waits_for_standard_stream(const std::vector<std::uint64_t>& call) {
  return call.size() > 1 && (call[0] == SYS_read || call[0] == SYS_write) &&
         call[1] <= STDERR_FILENO;
}

}  // namespace

void SignsOfLife::measure(const std::vector<Member*>& ranks, const ProcessTable& job) {
  before_ = std::exchange(now_, {});
  for (const auto& [pid, process] : job.all) {
    Usage& usage = now_[pid];
    usage.cpu = process.cpu + process.cpu_of_children;
    usage.io = bytes_moved(read_proc(pid, "io"));
    for (const pid_t thread : threads_of(pid)) {
      const std::string status = read_proc(pid, fmt::format("task/{}/status", thread));
      // The thread that serves a c10d store answers polls, whatever state the job is in.
      if (status.starts_with("Name:\tpt_tcpstore")) {
        const std::uint64_t served = bytes_moved(read_proc(pid, fmt::format("task/{}/io", thread)));
        usage.io -= std::min(usage.io, served);
      }
      const ProcessInfo info = read_thread(pid, thread).value_or(ProcessInfo{});
      usage.threads[thread] = {.cpu = info.cpu,
                               .wakeups = number_after(status, "\nvoluntary_ctxt_switches:"),
                               .began_at = info.began_at,
                               .call = system_call_of(pid, thread)};
    }
  }
  int store_port = 0;
  for (const Member* rank : ranks) {
    Usage& usage = now_[rank->pid];
    usage.python_runs = rank->page().python_runs;
    for (const job::ProgressPage::PhaseTimes& phase : rank->page().phases) {
      usage.time_in_phases += phase.spent;
    }
    store_port = std::max(store_port, rank->facts.store_port);
  }
  // NCCL's watchdog and the other nodes' supervisors poll the store, whatever state the job is in.
  traffic_.sample(store_port);
  const Instant now = std::chrono::steady_clock::now();
  interval_ = now - std::exchange(measured_at_, now);
}

bool SignsOfLife::look(const std::vector<Member*>& ranks, const ProcessTable& job,
                       bool may_interrupt) {
  measure(ranks, job);
  if (before_.empty()) {
    return false;
  }
  const bool any_is_stopped = std::ranges::any_of(ranks, [&](const Member* rank) {
    return job.all.contains(rank->pid) && job.find(rank->pid)->state == 'T';
  });
  std::map<pid_t, Verdict> verdicts;
  std::set<pid_t> launchers;
  bool any_waits_alone = false;
  Instant new_after{};
  waiting_.clear();
  for (const Member* rank : ranks) {
    const ProcessInfo* process = job.find(rank->pid);
    if (process == nullptr) {
      continue;
    }
    const Verdict verdict = verdicts[rank->pid] =
        judge(*rank, *process, any_is_stopped, may_interrupt);
    if (verdict == Verdict::kAlive) {
      return true;
    }
    if (verdict == Verdict::kWaitsForPeers) {
      waiting_.insert(rank->pid);
    }
    any_waits_alone = any_waits_alone || verdict == Verdict::kWaitsAlone;
    if (rank->facts.under_torchrun) {
      const std::vector<pid_t> ancestors = job.ancestors_of(rank->pid);
      launchers.insert(ancestors.begin(), ancestors.end());
    }
    // A loader starts workers for each epoch, and the idle ones wait with a timeout.
    new_after =
        std::max(new_after, rank->place() == "loader"
                                ? Instant::max()
                                : job::from_page_time(rank->page().last_beat_at) - kClockTick);
  }
  return any_waits_alone && std::ranges::any_of(job.all, [&](const auto& entry) {
           const auto& [pid, process] = entry;
           // A process works for the nearest rank above it, or for them all if there is none.
           std::vector<pid_t> line = job.ancestors_of(pid);
           line.insert(line.begin(), pid);
           const auto owner =
               std::ranges::find_if(line, [&](pid_t each) { return verdicts.contains(each); });
           const bool is_rank = verdicts.contains(pid);
           return (owner == line.end() || verdicts[*owner] == Verdict::kWaitsAlone) &&
                  is_helping(process, is_rank, !is_rank && launchers.contains(pid), new_after);
         });
}

SignsOfLife::Verdict SignsOfLife::judge(const Member& rank, const ProcessInfo& process,
                                        bool any_is_stopped, bool may_interrupt) {
  if (process.state == 'T') {
    return Verdict::kStopped;
  }
  Usage& now = now_[rank.pid];
  Usage& before = before_[rank.pid];
  const pid_t trainer = rank.training_thread();
  const ThreadUsage& thread = now.threads[trainer];
  const ThreadUsage& thread_before = before.threads[trainer];
  const std::string_view place = rank.place();

  // Python can only be asked about its main thread. Any other is taken to run if it is scheduled.
  const bool has_run =
      trainer == rank.pid && rank.facts.probe > 0
          ? now.python_runs != before.python_runs
          : thread.wakeups != thread_before.wakeups || thread.cpu != thread_before.cpu;
  // A DataLoader wakes every few seconds to check on its workers, however stuck they are.
  if ((has_run && place != "loader") || process.state == 't' ||
      now.time_in_phases != before.time_in_phases ||
      static_cast<double>(traffic_.bytes_of(rank.pid)) > kBulk * to_seconds(interval_)) {
    return Verdict::kAlive;
  }
  if (place == "collective") {
    return Verdict::kWaitsForPeers;
  }
  // Stoker's own waits have deadlines, but a save also waits for a stopped rank's part.
  if (place == "stoker" || std::ranges::any_of(rank.page().phases, [](const auto& phase) {
        return phase.began_at != 0;
      })) {
    return any_is_stopped ? Verdict::kWaitsForPeers : Verdict::kAlive;
  }
  if (place == "timed wait" || place == "debugger" || is_timed_sleep(thread.call) ||
      (place == "own" && is_timed_wait(thread.call)) || waits_for_standard_stream(thread.call)) {
    return Verdict::kAlive;
  }
  const Verdict verdict = judge_threads(rank, may_interrupt);
  // DDP and FSDP wait for their collectives inside the backward pass.
  if (verdict == Verdict::kWaitsAlone && place == "backward") {
    return moves_data(rank.pid, kBulk) ? Verdict::kAlive : Verdict::kWaitsForPeers;
  }
  return verdict;
}

SignsOfLife::Verdict SignsOfLife::judge_threads(const Member& rank, bool may_interrupt) {
  Usage& now = now_[rank.pid];
  Usage& before = before_[rank.pid];
  if (!is_busy(now.cpu - before.cpu)) {
    return Verdict::kWaitsAlone;
  }
  const DeviceWait device_wait(rank);
  if (!device_wait.is_possible()) {
    return Verdict::kAlive;
  }
  if (may_interrupt) {
    spinning_.erase(rank.pid);
    Duration work = now.cpu - before.cpu;
    for (const auto& [thread, usage] : now.threads) {
      const Duration used = usage.cpu - before.threads[thread].cpu;
      if (!is_busy(used)) {
        continue;
      }
      if (!device_wait.is_spinning(thread)) {
        return Verdict::kAlive;
      }
      work -= used;
      if (thread == rank.training_thread()) {
        spinning_.insert(rank.pid);
      }
    }
    // What is left is the work of short-lived threads and children, give or take some rounding.
    if (is_busy(work / 4)) {
      return Verdict::kAlive;
    }
  }
  return spinning_.contains(rank.pid) ? Verdict::kWaitsForPeers : Verdict::kWaitsAlone;
}

bool SignsOfLife::is_helping(const ProcessInfo& process, bool is_rank, bool is_torchrun,
                             Instant new_after) {
  Usage& now = now_[process.pid];
  Usage& before = before_[process.pid];
  // torchrun keeps polling its rendezvous. `stoker-c++` is idle while the pool builds for it.
  if ((!is_rank && is_busy(now.cpu - before.cpu)) ||
      moves_data(process.pid, is_torchrun ? kBulk : kTrickle) || process.name == "stoker-c++") {
    return true;
  }
  // torchrun and Inductor's idle workers poll with short sleeps for as long as they live.
  const bool polls =
      is_torchrun || read_proc(process.pid, "cmdline").find("compile_worker") != std::string::npos;
  return process.state != 'T' && std::ranges::any_of(now.threads, [&](const auto& entry) {
           const auto& [thread, usage] = entry;
           const bool sleeps = is_timed_sleep(usage.call) ||
                               (!is_rank && thread == process.pid && is_timed_epoll(usage.call)) ||
                               (usage.began_at > new_after && is_timed_wait(usage.call));
           return sleeps &&
                  (!polls || (is_torchrun && usage.wakeups == before.threads[thread].wakeups));
         });
}

bool SignsOfLife::is_busy(Duration cpu) const { return cpu >= interval_ * kBusyShare; }

bool SignsOfLife::moves_data(pid_t pid, double bytes_per_second) {
  const std::uint64_t io = now_[pid].io - std::min(before_[pid].io, now_[pid].io);
  return static_cast<double>(io + traffic_.bytes_of(pid)) >
         bytes_per_second * to_seconds(interval_);
}

}  // namespace stoker::cli
