#include "services/cli/supervisor/job_processes.h"

#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "common/process/process_watch.h"
#include "common/random.h"
#include "common/text.h"
#include "services/cli/supervisor/signal_routes.h"
#include "services/contracts/job/job_socket.h"

namespace stoker::cli {
namespace {

/// How long a signal is held before it is passed on. A sender that goes through every process, or
/// that signals this one and then its group, has finished by then.
constexpr Duration kSignalDelay = 50ms;
constexpr Duration kTimeToTerminate = 5s;
constexpr std::size_t kMostMembers = 4096;

/// Each live member costs two descriptors, and some must be left for everything else.
std::size_t most_live_members() {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<std::size_t>(kMostMembers, limit.rlim_cur / 3);
}

}  // namespace

Status JobProcesses::open(Environment& environment) {
  const std::string name = "stoker-run-" + random_hex(16);
  STOKER_ASSIGN(listener_, job::listen_for_job(name));
  environment[job::kSocketVariable] = name;

  sigset_t child;
  ::sigemptyset(&child);
  ::sigaddset(&child, SIGCHLD);
  ::pthread_sigmask(SIG_BLOCK, &child, nullptr);
  child_events_ = Fd(::signalfd(-1, &child, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!child_events_) {
    return fail_errno("cannot watch the job's processes");
  }
  const std::string& run_id = environment.at("STOKER_RUN_ID");
  STOKER_ASSIGN(group_witness_, Witness::start(children_, Witness::Place::kThisGroup, run_id));
  STOKER_ASSIGN(outside_witness_, Witness::start(children_, Witness::Place::kOwnSession, run_id));
  return {};
}

Status JobProcesses::start(const Command& command) {
  members_.clear();
  signals_had_.clear();
  command_status_.reset();
  STOKER_ASSIGN(command_, children_.start(command));
  oom_watch_.include(command_);
  return {};
}

void JobProcesses::handle_events(Deadline deadline) {
  EventSet events;
  events.add(listener_, [&] { accept_newcomers(); });
  for (Newcomer& newcomer : newcomers_) {
    events.add(newcomer.socket, [&] { hear_newcomer(newcomer); });
  }
  for (Member& member : members_) {
    events.add(member.socket, [&] { hear_member(member); });
    events.add(member.exit, [&] {
      hear_member(member);
      member.note_end();
    });
  }
  standbys_.add_events(events);
  events.add(foreground_.signals(), [&] {
    for (const Foreground::Signal signal : foreground_.take_signals()) {
      queue_signal(signal.number, 0);
    }
  });
  events.add(child_events_, [] {});
  events.wait(std::min({deadline, next_chores_,
                        pending_signals_.empty() ? Deadline::never() : Deadline::after(10ms)}));

  std::erase_if(newcomers_, [](const Newcomer& each) { return !each.socket; });
  reap();
  for (const auto& [standby, number] : standbys_.take_signals()) {
    queue_signal(number, standby);
  }
  while (!pending_signals_.empty() &&
         std::chrono::steady_clock::now() >= pending_signals_.front().at + kSignalDelay) {
    pass_on(pending_signals_.front());
    pending_signals_.erase(pending_signals_.begin());
  }
  if (next_chores_.expired()) {
    do_chores();
    next_chores_ = Deadline::after(1s);
  }
}

bool JobProcesses::wait_until(const std::function<bool()>& condition, Deadline deadline) {
  // Not every change makes an event, so the condition is also checked at growing intervals.
  for (Duration pause = 2ms; !condition(); pause = std::min<Duration>(2 * pause, 100ms)) {
    if (deadline.expired()) {
      return false;
    }
    handle_events(std::min(deadline, Deadline::after(pause)));
  }
  return true;
}

void JobProcesses::do_chores() {
  standbys_.tend();
  if (!command_status_) {
    oom_watch_.include(command_);
  }
  oom_watch_.look();
}

void JobProcesses::accept_newcomers() {
  while (Fd socket{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
    ucred peer{};
    socklen_t size = sizeof peer;
    const auto live = static_cast<std::size_t>(std::ranges::count_if(members_, &Member::is_alive));
    // Any user can connect to an abstract socket.
    if (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
        peer.uid == ::geteuid() && live + newcomers_.size() < most_live_members()) {
      hear_newcomer(newcomers_.emplace_back(peer.pid, std::move(socket)));
    }
  }
}

void JobProcesses::hear_newcomer(Newcomer& newcomer) {
  auto packet = job::receive_packet(newcomer.socket.get());
  if (packet && !*packet) {
    return;
  }
  Fd socket = std::move(newcomer.socket);
  if (packet && (*packet)->word == "claim") {
    standbys_.claim((*packet)->text, newcomer.pid, std::move(socket));
  } else if (packet && (*packet)->word == "attach") {
    auto memory =
        SharedMemory::map(std::move((*packet)->descriptor), SharedMemory::Access::kReadWrite);
    if (!memory || memory->size().count != sizeof(job::ProgressPage)) {
      return;
    }
    memory->close_descriptor();
    for (Member& earlier : members_) {
      if (earlier.pid == newcomer.pid && earlier.is_alive()) {  // It has called exec.
        earlier.note_end();
        earlier.status = ExitStatus{};
      }
    }
    Member& member = members_.emplace_back(Member{.pid = newcomer.pid,
                                                  .attached_at = std::chrono::steady_clock::now(),
                                                  .socket = std::move(socket),
                                                  .memory = *std::move(memory)});
    oom_watch_.include(member.pid);
    hear_member(member);
    if (auto exit = watch_process(member.pid)) {
      member.exit = *std::move(exit);
    } else {
      member.note_end();
    }
  }
}

void JobProcesses::hear_member(Member& member) {
  while (member.socket) {
    auto packet = job::receive_packet(member.socket.get());
    if (!packet) {
      member.socket.reset();
    } else if (!*packet) {
      return;
    } else if ((*packet)->word == "facts") {
      member.learn((*packet)->text);
    } else if ((*packet)->word == "recipe" && member.was_asked_for_recipe) {
      standbys_.prepare(member, (*packet)->text, std::move((*packet)->descriptor));
    }
  }
}

void JobProcesses::reap() {
  for (signalfd_siginfo ignored{}; ::read(child_events_.get(), &ignored, sizeof ignored) > 0;) {
  }
  const std::map<pid_t, ExitStatus> ended = children_.reap();
  if (ended.contains(command_)) {
    accept_newcomers();
  }
  for (Member& member : members_) {
    // When the command ends, its last words and its ranks' deaths may not have been seen yet.
    const bool is_child = ended.contains(member.pid);
    if (member.is_alive() && !ended.empty() &&
        (is_child || wait_readable(member.exit.get(), Deadline::after(0s)))) {
      hear_member(member);
      member.note_end();
    }
    if (is_child && !member.status) {
      member.status = ended.at(member.pid);
    }
  }
  for (const auto& [pid, status] : ended) {
    if (pid == command_) {
      command_status_ = status;
    } else if (standbys_.note_end(pid, status) && status.signal == SIGKILL) {
      oom_watch_.discount_last_kill();
    }
  }
  // A loader's workers come and go with every epoch, and torchrun may restart its ranks for ever.
  std::size_t count = members_.size();
  std::erase_if(members_, [&](const Member& each) {
    const bool tells_nothing = !each.is_rank() && !each.has_beaten() &&
                               each.facts.exception.empty() && each.facts.rank < 0 &&
                               each.facts.is_exiting;
    const bool goes = !each.is_alive() && (tells_nothing || count > kMostMembers);
    count -= goes ? 1 : 0;
    return goes;
  });
}

void JobProcesses::queue_signal(int number, pid_t only_for) {
  if (std::ranges::any_of(pending_signals_, [&](const PendingSignal& each) {
        return each.number == number && each.only_for == only_for;
      })) {
    return;
  }
  pending_signals_.push_back({number, std::chrono::steady_clock::now(), only_for});
  if (only_for == 0) {
    signals_had_.insert(number);
    stop_signals_ += is_stop_signal(number) ? 1 : 0;
  }
}

void JobProcesses::pass_on(const PendingSignal& signal) {
  const bool all_had_it = outside_witness_->had(signal.number, signal.at);
  if (signal.only_for != 0) {
    if (!all_had_it && table().find(signal.only_for) != nullptr) {
      ::kill(signal.only_for, signal.number);
    }
    return;
  }
  const bool group_had_it = group_witness_->had(signal.number, signal.at);
  const ProcessTable job = table();
  for (const ProcessInfo* target : signal_targets(job, ::getpid(), signal.number)) {
    if (!all_had_it && !(group_had_it && target->group == ::getpgrp())) {
      ::kill(target->pid, signal.number);
    }
    if (is_stop_signal(signal.number) && !target->ignores(signal.number)) {
      signalled_.insert(target->pid);
      ::kill(target->pid, SIGCONT);
    }
  }
}

ProcessTable JobProcesses::raw_table() const {
  std::set<pid_t> others = standbys_.unpromoted();
  others.insert({group_witness_->pid(), outside_witness_->pid()});
  return ProcessTable::of_host().below(::getpid(), others);
}

ProcessTable JobProcesses::table() const {
  ProcessTable job = raw_table();
  for (const auto& [stand_in, standby] : standbys_.stand_ins()) {
    if (job.all.contains(stand_in) && job.all.contains(standby)) {
      job.all[standby].parent = job.all[stand_in].parent;
      job.all.erase(stand_in);
    }
  }
  return job;
}

pid_t JobProcesses::command_pid() const {
  const std::map<pid_t, pid_t> stand_ins = standbys_.stand_ins();
  return stand_ins.contains(command_) ? stand_ins.at(command_) : command_;
}

void JobProcesses::let_signalled_finish() {
  wait_until([&] { return pending_signals_.empty(); }, Deadline::never());
  // A wrapper that died of the signal, as Python's does of Ctrl-C, did not pass it on.
  if (const int signal = command_status_->signal;
      has_had(signal) && signalled_.contains(command_)) {
    const ProcessTable job = table();
    const bool group_had_it = group_witness_->had(signal, {});
    for (const ProcessInfo* target : signal_targets(job, ::getpid(), signal)) {
      const bool is_told_by_launcher = std::ranges::any_of(
          job.ancestors_of(target->pid), [&](pid_t each) { return signalled_.contains(each); });
      if (!target->ignores(signal) && !is_told_by_launcher &&
          signalled_.insert(target->pid).second && !group_had_it) {
        ::kill(target->pid, signal);
      }
    }
  }
  const int signals_so_far = stop_signals_;
  wait_until(
      [&] {
        const ProcessTable job = raw_table();
        const auto is_left = [&](pid_t pid) { return job.all.contains(pid); };
        const auto is_live_rank = [](const Member& each) {
          return each.is_alive() && each.is_rank();
        };
        return stop_signals_ > signals_so_far || (std::ranges::none_of(signalled_, is_left) &&
                                                  std::ranges::none_of(members_, is_live_rank));
      },
      Deadline::never());
}

void JobProcesses::kill(Member& member) {
  if (member.is_alive()) {
    member.was_killed_by_us = true;
    ::kill(member.pid, SIGKILL);
  }
}

void JobProcesses::end_attempt() {
  const auto signal_all = [&](int signal, const std::set<pid_t>& but) {
    for (const auto& [pid, _] : table().all) {
      if (!but.contains(pid)) {
        ::kill(pid, signal);
      }
    }
  };
  const auto are_gone = [&] { return command_status_ && raw_table().all.empty(); };

  // torchrun is killed with its ranks. It would only spend a second on reporting that they died.
  const ProcessTable job = table();
  std::set<pid_t> killed;
  for (Member& member : members_) {
    if (member.is_rank() && job.all.contains(member.pid)) {
      killed.insert(member.pid);
      member.was_killed_by_us = true;
    }
    if (member.is_rank() && member.facts.under_torchrun && job.all.contains(member.facts.parent)) {
      killed.insert(member.facts.parent);
    }
  }
  // A script that is still running must not go on to its next command.
  if (!command_status_) {
    signal_all(SIGTERM, killed);
  }
  for (const pid_t pid : killed) {
    ::kill(pid, SIGKILL);
  }
  // Helpers such as `tee` end by themselves, once they have passed on what the job wrote last.
  if (command_status_ && !wait_until(are_gone, Deadline::after(200ms))) {
    signal_all(SIGTERM, {});
  }
  signal_all(SIGCONT, {});
  const int signals_so_far = stop_signals_;
  bool has_told = false;
  for (Duration wait = kTimeToTerminate; !wait_until(are_gone, Deadline::after(wait)); wait = 1s) {
    const ProcessTable left = raw_table();
    for (const auto& [pid, process] : left.all) {
      // One that is stuck in a driver dies only when that returns, and may hold a device till then.
      if ((::kill(pid, SIGKILL) != 0 || wait < kTimeToTerminate) &&
          !std::exchange(has_told, true)) {
        say(fmt::format("stoker: waiting for process {} ({}), which SIGKILL has not ended\n", pid,
                        printable(process.name)));
      }
    }
    if (stop_signals_ > signals_so_far) {
      break;
    }
  }
}

}  // namespace stoker::cli
