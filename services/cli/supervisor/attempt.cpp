#include "services/cli/supervisor/attempt.h"

#include <algorithm>
#include <csignal>

#include "services/cli/supervisor/hang_report.h"
#include "services/contracts/job/job_socket.h"

namespace stoker::cli {
namespace {

/// Other nodes read the store once a second, and it may be about to end with this node's ranks.
constexpr Duration kTimeForNews = 1500ms;
/// How long the other nodes have to say where their ranks hang.
constexpr Duration kTimeForHungRanks = 6s;
/// A node joins the store some seconds after its ranks have, and hears only what is posted later.
constexpr Duration kTimeForNodesToJoin = 5s;
constexpr Duration kTimeForStoreToGo = 15s;
/// torchrun's rendezvous may be on a node that ends its attempt a little later than the store's.
constexpr Duration kTimeForRendezvousToGo = 2s;

Failure unusable_standby() {
  return {.ending = "a standby that could not be used",
          .needs_cold_start = true,
          .at = std::chrono::steady_clock::now(),
          .status = ExitStatus{.code = 1}};
}

}  // namespace

AttemptOutcome Attempt::run() {
  processes_.standbys().begin_attempt(options_.keeps_standbys);
  std::optional<Failure> failure;
  for (Deadline next_look = Deadline::after(1s); !failure && !processes_.command_status();) {
    processes_.handle_events(next_look);
    ask_for_recipes();
    failure = needs_cold_start() ? end_for_cold_start() : check_for_crash();
    if (!failure && !processes_.command_status() && next_look.expired()) {
      next_look = Deadline::after(1s);
      watch_.look();
      failure = check_for_hang();
      options_.on_progress(progress(), is_hung_);
    }
  }

  // The cause is settled first, since ending what is left of the attempt makes more deaths.
  const std::optional<ExitStatus> command = processes_.command_status();
  AttemptOutcome outcome{.was_stopped = processes_.told_to_stop() || was_preempted()};
  if (outcome.was_stopped && command) {
    processes_.let_signalled_finish();
  } else if (!failure && !command->success()) {
    failure = describe_crash(processes_.members(), command, processes_.oom_watch());
    prefer_cause_elsewhere(*failure);
  } else if (const Member* first = first_to_fail(processes_.members());
             !failure && first != nullptr && first->has_beaten() &&
             !first->facts.exception.empty()) {
    say(fmt::format(
        "stoker: rank {} raised an exception, but the command succeeded and is not restarted; a "
        "pipeline passes a failure on only after `set -o pipefail`\n",
        first->rank()));
  }
  if (failure && needs_cold_start()) {
    failure = unusable_standby();
  }
  outcome.needs_cold_start = failure && failure->needs_cold_start;
  outcome.status = command.value_or(failure && failure->status ? *failure->status
                                                               : ExitStatus{.signal = SIGKILL});
  outcome.will_restart =
      failure && (outcome.needs_cold_start ? !processes_.told_to_stop() : would_restart());
  // What a successful command leaves running in the background is its own affair.
  if (failure || outcome.was_stopped) {
    processes_.end_attempt();
  }
  // A new rank that found the old attempt's store, on a node that has yet to restart, would fail.
  if (NodeLink* nodes = watch_.other_nodes(); nodes != nullptr && outcome.will_restart) {
    processes_.wait_until([&] { return nodes->view().is_closed || processes_.told_to_stop(); },
                          Deadline::after(kTimeForStoreToGo));
    processes_.wait_until([&] { return processes_.told_to_stop(); },
                          Deadline::after(kTimeForRendezvousToGo));
  }
  outcome.progress = progress(failure ? std::optional(failure->at) : std::nullopt);
  outcome.failure = std::move(failure);
  return outcome;
}

AttemptProgress Attempt::progress(std::optional<Instant> worked_until) const {
  const Instant now = std::chrono::steady_clock::now();
  // A job that was left hanging did no work meanwhile, even if a timeout then ends it with an
  // error.
  return measure_progress(processes_.members(), options_.began,
                          is_hung_ ? watch_.last_sign_at() : worked_until.value_or(now), now);
}

bool Attempt::would_restart() const {
  return !processes_.told_to_stop() && policy_.would_restart(progress());
}

bool Attempt::needs_cold_start() const {
  return std::ranges::any_of(processes_.members(),
                             [](const Member& each) { return each.facts.needs_cold_start; });
}

bool Attempt::launcher_restarts() const {
  return std::ranges::any_of(processes_.members(),
                             [](const Member& each) { return each.facts.launcher_restarts; });
}

bool Attempt::was_preempted() const {
  const std::optional<ExitStatus> command = processes_.command_status();
  return processes_.has_had(SIGUSR1) && command && !command->success() &&
         (command->code == ExitStatus{.signal = SIGUSR1}.shell_code() ||
          std::ranges::any_of(processes_.members(),
                              [](const Member& each) { return each.facts.was_preempted; }));
}

void Attempt::ask_for_recipes() {
  Members& members = processes_.members();
  // A rank may take its first step while this runs, so that is looked at only once.
  std::set<pid_t> due;
  for (const Member& member : members) {
    if (member.socket && member.has_beaten() && !member.was_asked_for_recipe) {
      due.insert(member.pid);
    }
  }
  if (!options_.keeps_standbys || due.empty()) {
    return;
  }
  // Any standby that this attempt has not claimed by its first step is of no use to it.
  if (!std::exchange(has_dismissed_old_standbys_, true)) {
    processes_.standbys().dismiss_older_than(options_.began);
  }
  const ProcessTable job = processes_.table();
  std::map<pid_t, std::string> questions;
  for (const Member* rank : watch_.ranks()) {
    if (!rank->has_beaten()) {
      continue;
    }
    questions[rank->pid] = "recipe";
    for (const pid_t launcher : job.ancestors_of(rank->pid)) {
      questions[launcher] = "recipe";
    }
    for (const auto& [pid, process] : job.all) {
      if (process.parent == rank->pid && due.contains(rank->pid)) {
        questions.try_emplace(pid, "recipe if-worker");
      }
    }
  }
  for (Member& member : members) {
    const bool is_wanted = questions.contains(member.pid);
    if ((is_wanted || due.contains(member.pid)) &&
        !std::exchange(member.was_asked_for_recipe, true) && is_wanted) {
      job::send_packet(member.socket.get(), questions[member.pid]);
    }
  }
}

bool Attempt::tell_other_nodes(const Failure& crash) {
  NodeLink* nodes = watch_.other_nodes();
  if (nodes == nullptr) {
    return false;
  }
  nodes->expect_news();
  if (crash.lost_peer || std::exchange(has_posted_crash_, true)) {
    return false;
  }
  nodes->post(to_news(crash));
  processes_.wait_until([&] { return nodes->view().is_closed; }, Deadline::after(kTimeForNews));
  return true;
}

std::optional<Failure> Attempt::end_for_cold_start() {
  if (processes_.told_to_stop()) {
    return std::nullopt;
  }
  // The process's parent cannot be left to end the attempt: it may wait for ever, or succeed.
  Failure failure = unusable_standby();
  processes_.wait_until(
      [&] {
        watch_.look();
        return watch_.world_size() == 1 || watch_.sees_all_ranks() || processes_.command_status();
      },
      Deadline::after(kTimeForNodesToJoin));
  tell_other_nodes(failure);
  return failure;
}

std::optional<Failure> Attempt::check_for_crash() {
  Members& members = processes_.members();
  const auto has_crashed = [](const Member& each) {
    return (each.facts.in_group || (each.facts.under_torchrun && each.is_rank())) &&
           !each.was_killed_by_us &&
           (!each.facts.exception.empty() || (each.status && !each.status->success()));
  };
  // A torchrun that restarts its own ranks is left to, and may go on without a node.
  if (std::ranges::none_of(members, has_crashed) || launcher_restarts() ||
      processes_.told_to_stop() || processes_.has_had(SIGUSR1)) {
    return std::nullopt;
  }
  const Member* first = first_to_fail(members);
  if (first == nullptr || !has_crashed(*first)) {
    return std::nullopt;
  }
  Failure failure = describe_crash(members, processes_.command_status(), processes_.oom_watch());
  if (tell_other_nodes(failure)) {
    return std::nullopt;
  }

  // The launcher would send the other ranks SIGTERM and give them 30 s. That is cut short, unless
  // the script has a use for the signal. After an exception the launcher has the logs to print.
  if (!(first->facts.under_torchrun || first->facts.under_spawn) || !first->status ||
      first->status->signal == 0 || processes_.command_status() || !would_restart()) {
    return std::nullopt;
  }
  const ProcessTable job = processes_.table();
  const std::vector<Member*> survivors = watch_.ranks();
  if (std::ranges::any_of(survivors, [&](const Member* rank) {
        return job.all.contains(rank->pid) && job.find(rank->pid)->catches(SIGTERM) &&
               !rank->facts.only_loop_handles_sigterm;
      })) {
    return std::nullopt;
  }
  if (first->facts.under_torchrun && first->facts.parent == processes_.command_pid()) {
    prefer_cause_elsewhere(failure);
    return failure;
  }
  for (Member* rank :
       survivors) {  // A script around the launcher decides for itself what comes next.
    processes_.kill(*rank);
  }
  return std::nullopt;
}

std::optional<Failure> Attempt::check_for_hang() {
  if (processes_.told_to_stop()) {
    return std::nullopt;
  }
  if (auto failure = watch_.crash_elsewhere();
      failure && (failure->needs_cold_start || (!launcher_restarts() && would_restart()))) {
    return failure;
  }
  if (!watch_.is_hung()) {
    if (std::exchange(is_hung_, false)) {
      say("stoker: the job is running again\n");
    }
    return std::nullopt;
  }
  if (is_hung_) {
    return std::nullopt;
  }
  const bool sees_all = watch_.sees_all_ranks();
  const bool is_doomed = sees_all && would_restart();
  Failure failure = investigate_hang(is_doomed);
  limit_.note_hang(progress().last_step);
  if (is_doomed) {
    return failure;
  }
  is_hung_ = true;
  say(fmt::format("stoker: it is left running, since {}\n",
                  !sees_all ? "it may be waiting for ranks that no `stoker run` watches"
                  : policy_.has_restarts_left() ? "restarts have got it no further"
                                                : "it has no restart left"));
  return std::nullopt;
}

Failure Attempt::investigate_hang(bool is_doomed) {
  Failure failure{
      .cause = job::Cause::kHang,
      .ending = fmt::format(
          "no {} for {}",
          limit_.mode() == HangLimit::Mode::kAuto ? "sign of life" : "step or heartbeat",
          to_string(watch_.quiet())),
      .at = watch_.last_sign_at()};
  const std::vector<Member*> ranks = watch_.ranks();
  const int world_size = watch_.world_size();
  NodeLink* nodes = watch_.other_nodes();
  for (Member* rank : ranks) {
    rank->facts.collectives = -1;
    job::send_packet(rank->socket.get(), "count");
  }
  const auto has_counted = [](const Member* rank) { return rank->facts.collectives >= 0; };
  processes_.wait_until([&] { return std::ranges::all_of(ranks, has_counted); },
                        Deadline::after(300ms));
  for (const Member* rank : ranks) {
    const bool is_stopped = read_process(rank->pid).value_or(ProcessInfo{}).state == 'T';
    failure.hung_ranks.push_back(
        {rank->rank(), is_stopped, watch_.was_waiting(*rank), rank->facts.collectives});
  }
  // The nodes speak before any stopped rank is continued, which would set the others going.
  if (nodes != nullptr) {
    nodes->post(to_news(failure));
    processes_.wait_until(
        [&] {
          const NodeLink::View view = nodes->view();
          std::vector<HungRank> heard;
          for (const Failure& news : from_news(view.news)) {
            heard.insert(heard.end(), news.hung_ranks.begin(), news.hung_ranks.end());
          }
          if (heard.size() > failure.hung_ranks.size()) {
            failure.hung_ranks = heard;
          }
          return std::ssize(heard) >= world_size || view.is_closed;
        },
        Deadline::after(kTimeForHungRanks));
    processes_.wait_until([&] { return nodes->view().is_closed; }, Deadline::after(500ms));
  }
  failure.rank = rank_at_fault(failure.hung_ranks, world_size);

  std::string blame;
  if (const auto found = std::ranges::find(failure.hung_ranks, failure.rank, &HungRank::rank);
      found != failure.hung_ranks.end() && (found->is_stopped || world_size > 1)) {
    blame = fmt::format(
        "; rank {} {}", found->rank,
        found->is_stopped ? "is stopped" : "is not in the collective where the rest wait");
  }
  const std::optional<std::int64_t> step = progress().last_step;
  say(fmt::format("stoker: a hang: {}{}{}\n", failure.ending,
                  step ? fmt::format(" after step {}", *step) : "", blame));
  say(collect_stacks(processes_, ranks, make_hang_folder(options_.hangs_folder, options_.label),
                     is_doomed));
  return failure;
}

void Attempt::prefer_cause_elsewhere(Failure& failure) {
  NodeLink* nodes = watch_.other_nodes();
  if (nodes == nullptr) {
    return;
  }
  if (!failure.lost_peer && !std::exchange(has_posted_crash_, true)) {
    nodes->post(to_news(failure));
    processes_.wait_until([&] { return nodes->view().is_closed; }, Deadline::after(kTimeForNews));
  }
  if (!failure.lost_peer) {
    return;
  }
  const auto has_news = [&] { return nodes->view().is_closed || !nodes->view().news.empty(); };
  processes_.wait_until(has_news, Deadline::after(kTimeForNews));
  std::vector<HungRank> hung;
  const std::vector<Failure> news = from_news(nodes->view().news);
  for (const Failure& each : news) {
    hung.insert(hung.end(), each.hung_ranks.begin(), each.hung_ranks.end());
  }
  if (news.empty()) {
    failure.rank.reset();  // The rank at fault is on another node, which has not named it.
    failure.ending = "the loss of a rank on another node";
    return;
  }
  const Instant at = failure.at;
  failure = news.front();
  failure.at = at;
  if (failure.cause == job::Cause::kHang) {
    failure.rank = rank_at_fault(hung, std::numeric_limits<int>::max());
  }
}

}  // namespace stoker::cli
