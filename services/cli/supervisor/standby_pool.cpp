#include "services/cli/supervisor/standby_pool.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>

#include "common/resources.h"
#include "common/text.h"
#include "services/cli/foreground.h"
#include "services/cli/supervisor/process_table.h"
#include "services/contracts/job/job_socket.h"

namespace stoker::cli {
namespace {

/// About what a standby holds once it has imported PyTorch and a model library.
constexpr Bytes kStandbySize = mebibytes(600);
/// A job that keeps every core busy would never let a standby at idle priority get ready.
constexpr Duration kLongestIdle = 60s;
/// A standby that is claimed in the middle of an import has to finish that first.
constexpr Duration kLongestClaim = 20s;

/// What must stay free for the job itself to grow.
Bytes memory_to_leave() {
  return std::clamp(Bytes{usable_memory().count / 10}, mebibytes(256), gibibytes(8));
}

/// Whether a process that is put at idle priority could be brought back, which needs a privilege.
bool can_undo_idle_priority() {
  constexpr rlim_t kNormalNice = 20;
  constexpr unsigned kCapSysNice = 23;
  rlimit limit{};
  ::getrlimit(RLIMIT_NICE, &limit);
  const std::uint64_t capabilities = number_after(read_proc(::getpid(), "status"), "CapEff:", 16);
  // Root's capabilities in a user namespace do not count for this.
  const bool is_real = read_proc(::getpid(), "uid_map").find("4294967295") != std::string::npos;
  return limit.rlim_cur >= kNormalNice || (is_real && (capabilities >> kCapSysNice & 1U) != 0);
}

void set_scheduling(pid_t pid, int policy) {
  ProcessTable family = ProcessTable::of_host().below(pid, {});
  family.all[pid] = {};
  const sched_param none{};
  for (const auto& [process, _] : family.all) {
    // The second round gets a thread that was started during the first.
    for (int round = 0; round < 2; ++round) {
      for (const pid_t thread : threads_of(process)) {
        ::sched_setscheduler(thread, policy, &none);
      }
    }
  }
}

}  // namespace

void StandbyPool::begin_attempt(bool may_restart) {
  attempt_began_ = std::chrono::steady_clock::now();
  may_restart_ = may_restart;
}

void StandbyPool::prepare(const Member& member, const std::string& key, Fd recipe) {
  const pid_t worker = member.facts.is_loader_worker ? member.pid : 0;
  for (Standby& standby : standbys_) {
    if (standby.state != Standby::State::kWaiting || standby.origin.key != key ||
        standby.origin.worker != worker) {
      continue;
    }
    // An old recipe is no good once the process that followed it has had to start again cold.
    if (standby.is_successor && !member.facts.from_standby) {
      dismiss(standby);
      continue;
    }
    if (standby.is_successor) {
      standby.origin.recipe = std::move(recipe);  // Its own successor gets the newer one.
    }
    return;
  }
  start({.key = key,
         .executable = member.facts.executable,
         .recipe = std::move(recipe),
         .worker = worker},
        /*is_successor=*/false);
}

void StandbyPool::start(Origin origin, bool is_successor) {
  // Those that have only just started have yet to take their memory.
  const Instant now = std::chrono::steady_clock::now();
  const auto growing = std::ranges::count_if(standbys_, [&](const Standby& each) {
    return each.state == Standby::State::kWaiting && now < each.since + 10s;
  });
  // A job may have dozens of workers, and their standbys must not crowd out those of the ranks.
  const Bytes to_leave = origin.worker == 0 ? memory_to_leave() : Bytes{usable_memory().count / 2};
  if (free_memory() < to_leave + Bytes{kStandbySize.count * (growing + 2)}) {
    if (origin.worker == 0 && !std::exchange(has_told_of_memory_, true)) {
      say("stoker: memory is too short for a standby, so a restart will be cold\n");
    }
    return;
  }
  auto ends = job::make_packet_pair();
  if (!ends) {
    return;
  }
  // The interpreter finds the variable as it starts, and then replaces itself as the recipe says.
  Environment environment = current_environment();
  environment["STOKER_STANDBY"] = "3 4";
  const auto pid =
      children_.start({.arguments = {origin.executable, "-c", ""},
                       .environment = std::move(environment),
                       .descriptors = {{3, ends->second.get()}, {4, origin.recipe.get()}},
                       .die_with_parent = true,
                       .keep_ignored_signals = true});
  if (!pid) {
    return;
  }
  std::ofstream(fmt::format("/proc/{}/oom_score_adj", *pid)) << 1000;
  const bool is_idle = can_undo_idle_priority();
  set_scheduling(*pid, is_idle ? SCHED_IDLE : SCHED_BATCH);
  standbys_.push_back({.origin = std::move(origin),
                       .is_successor = is_successor,
                       .pid = *pid,
                       .control = std::move(ends->first),
                       .since = now,
                       .is_idle_priority = is_idle});
}

void StandbyPool::claim(const std::string& key, pid_t claimant, Fd connection) {
  const auto standby = std::ranges::find_if(standbys_, [&](const Standby& each) {
    // A loader starts workers for each epoch, which must not use up those kept for a restart.
    return each.state == Standby::State::kWaiting && each.origin.key == key &&
           (each.origin.worker == 0 || each.since < attempt_began_);
  });
  const auto ends = job::make_packet_pair();
  if (standby == standbys_.end() || !ends) {
    return;
  }
  set_scheduling(standby->pid, SCHED_OTHER);
  standby->state = Standby::State::kClaimed;
  standby->since = std::chrono::steady_clock::now();
  standby->stand_in = claimant;
  standby->stand_in_connection = std::move(connection);
  if (!job::send_packet(standby->control.get(), "claim", ends->first.get()) ||
      !job::send_packet(standby->stand_in_connection.get(), "offer", ends->second.get())) {
    dismiss(*standby);
  }
}

void StandbyPool::dismiss(Standby& standby) {
  // A waiting standby leads a process group, in which are any compilers that it is running.
  if (standby.state != Standby::State::kPromoted) {
    ::kill(-standby.pid, SIGKILL);
    standby.state = Standby::State::kDismissed;
  }
  ::kill(standby.pid, SIGKILL);
  standby.control.reset();
  standby.stand_in_connection.reset();
}

void StandbyPool::give_up_claim(Standby& standby, std::string_view why) {
  say(fmt::format("stoker: a standby was not used: {}\n", printable(why)));
  dismiss(standby);
}

void StandbyPool::dismiss_waiting() { dismiss_older_than(Instant::max()); }

void StandbyPool::dismiss_older_than(Instant time) {
  for (Standby& standby : standbys_) {
    if (standby.state == Standby::State::kWaiting && standby.since < time) {
      dismiss(standby);
    }
  }
}

void StandbyPool::tend() {
  const Instant now = std::chrono::steady_clock::now();
  bool any_waits = false;
  for (Standby& standby : standbys_) {
    if (standby.state == Standby::State::kClaimed && now > standby.since + kLongestClaim) {
      give_up_claim(standby, "it was not ready");
    } else if (standby.state == Standby::State::kWaiting) {
      any_waits = true;
      if (now > standby.since + kLongestIdle && std::exchange(standby.is_idle_priority, false)) {
        set_scheduling(standby.pid, SCHED_BATCH);
      }
    }
  }
  if (any_waits && free_memory() < memory_to_leave()) {
    say("stoker: memory is short, so the standbys were let go, and a restart will be cold\n");
    dismiss_waiting();
  }
}

void StandbyPool::add_events(EventSet& events) {
  for (Standby& standby : standbys_) {
    events.add(standby.control, [&] { hear_standby(standby); });
    events.add(standby.stand_in_connection, [&] { hear_stand_in(standby); });
  }
}

void StandbyPool::hear_standby(Standby& standby) {
  const auto packet = job::receive_packet(standby.control.get());
  if (!packet) {
    dismiss(standby);
  } else if (*packet && (*packet)->word == "ready" && standby.state == Standby::State::kClaimed) {
    standby.state = Standby::State::kPromoted;
    job::send_packet(standby.stand_in_connection.get(), "promoted");
    job::send_packet(standby.control.get(), "promoted");
    standby.control.reset();
    // At any other priority, the successor could slow the restart down.
    if (may_restart_ && can_undo_idle_priority()) {
      standby.origin.worker = standby.origin.worker == 0 ? 0 : standby.pid;
      start(std::move(standby.origin), /*is_successor=*/true);
    }
  } else if (*packet) {
    give_up_claim(standby, (*packet)->text);
  }
}

void StandbyPool::hear_stand_in(Standby& standby) {
  const auto packet = job::receive_packet(standby.stand_in_connection.get());
  if (!packet) {
    dismiss(standby);  // Whoever killed the stand-in meant the process that it stands for.
  } else if (*packet && (*packet)->word == "signal") {
    signals_.emplace_back(standby.pid, std::strtol((*packet)->text.c_str(), nullptr, 10));
  }
}

bool StandbyPool::note_end(pid_t pid, ExitStatus status) {
  const auto standby = std::ranges::find(standbys_, pid, &Standby::pid);
  if (standby == standbys_.end()) {
    return false;
  }
  const bool was_promoted = standby->state == Standby::State::kPromoted;
  if (was_promoted) {
    job::send_packet(standby->stand_in_connection.get(),
                     fmt::format("ended {}", status.signal != 0 ? -status.signal : status.code));
  }
  standbys_.erase(standby);
  return !was_promoted;
}

std::set<pid_t> StandbyPool::unpromoted() const {
  std::set<pid_t> pids;
  for (const Standby& standby : standbys_) {
    if (standby.state != Standby::State::kPromoted) {
      pids.insert(standby.pid);
    }
  }
  return pids;
}

std::map<pid_t, pid_t> StandbyPool::stand_ins() const {
  std::map<pid_t, pid_t> pids;
  for (const Standby& standby : standbys_) {
    if (standby.state == Standby::State::kPromoted) {
      pids[standby.stand_in] = standby.pid;
    }
  }
  return pids;
}

}  // namespace stoker::cli
