#include "services/cli/supervisor/accounting.h"

#include <algorithm>

namespace stoker::cli {
namespace {

std::optional<std::int64_t> known_step(std::int64_t step) {
  return step == job::kNoStep ? std::nullopt : std::optional(step);
}

/// Returns the processes that have been this node's lowest rank. There are several if torchrun has
/// restarted its ranks, or if a script runs one trainer after another.
std::vector<const Member*> leading_members(const Members& members) {
  const auto standing = [](const Member& each) {
    return std::tuple(each.page().steps == 0, !each.has_beaten(), !each.is_rank(), each.rank());
  };
  std::vector<const Member*> leaders;
  for (const Member& member : members) {
    if (!leaders.empty() && standing(member) < standing(*leaders.front())) {
      leaders.clear();
    }
    if (leaders.empty() ||
        (standing(member) == standing(*leaders.front()) &&
         leaders.back()->ended_at.value_or(Instant::max()) <= member.attached_at)) {
      leaders.push_back(&member);
    }
  }
  return leaders;
}

/// Returns how long the process took to start: the time up to its first beat, less its phases and
/// less the step itself.
Duration time_to_start(const job::ProgressPage& page, Instant since) {
  Duration before = job::from_page_time(page.first_beat_at) - since;
  for (const job::ProgressPage::PhaseTimes& phase : page.phases) {
    before -= Duration(phase.spent_before_first_beat);
  }
  return std::max(before - Duration(page.shortest_step), {});
}

}  // namespace

AttemptProgress measure_progress(const Members& members, Instant began, Instant worked_until,
                                 Instant now) {
  AttemptProgress progress;
  std::array<double, job::kPhases> phases{};
  Duration starting{};
  Instant since = began;
  const std::vector<const Member*> leaders = leading_members(members);
  for (const Member* leader : leaders) {
    const job::ProgressPage& page = leader->page();
    const Instant end = std::min(leader->ended_at.value_or(now), worked_until);
    for (std::size_t i = 0; i < phases.size(); ++i) {
      const std::int64_t open_since = page.phases[i].began_at;
      const Duration open = open_since == 0 ? Duration() : end - job::from_page_time(open_since);
      phases[i] += to_seconds(Duration(page.phases[i].spent) + std::max(open, {}));
    }
    if (leader->has_beaten()) {
      starting += time_to_start(page, std::exchange(since, end));
      progress.last_beat_at = job::from_page_time(page.last_beat_at);
    }
    progress.steps += page.steps;
    progress.last_step = known_step(page.last_step);
    progress.last_saved = known_step(page.last_saved);
  }
  if (!leaders.empty()) {
    progress.resumed_from = known_step(leaders.front()->page().resumed_from);
    progress.knows_start = leaders.front()->page().knows_start;
    progress.starting_weights = leaders.front()->facts.starting_weights;
    progress.all_from_standby = std::ranges::all_of(members, [&](const Member& each) {
      return each.facts.from_standby || !(each.is_rank() || &each == leaders.front());
    });
  }

  // Each part takes no more than is left, so that the parts add up to the whole.
  job::TimeSpent& seconds = progress.seconds;
  double left = to_seconds(now - began);
  const auto take = [&](double part) {
    part = std::clamp(part, 0.0, left);
    left -= part;
    return part;
  };
  seconds.detecting = take(to_seconds(now - worked_until));
  seconds.restoring = take(phases[static_cast<std::size_t>(job::Phase::kRestoring)]);
  seconds.compiling = take(phases[static_cast<std::size_t>(job::Phase::kCompiling)]);
  seconds.saving = take(phases[static_cast<std::size_t>(job::Phase::kSaving)]);
  seconds.starting = take(progress.last_beat_at ? to_seconds(starting) : left);
  seconds.training = left;
  if (progress.last_step) {
    const Instant last_step_at = job::from_page_time(leaders.back()->page().last_step_at);
    progress.unfinished_seconds = std::clamp(to_seconds(worked_until - last_step_at), 0.0, left);
  }
  return progress;
}

double seconds_to_repeat(const AttemptProgress& failed, const AttemptProgress& later) {
  double share = 0;
  if (!later.knows_start) {
    share = !later.starting_weights.empty() && later.starting_weights == failed.starting_weights;
  } else if (!later.resumed_from || !failed.last_step) {
    share = later.resumed_from == failed.resumed_from || !later.resumed_from;
  } else {
    const std::int64_t first =
        failed.resumed_from.value_or(std::max<std::int64_t>(*failed.last_step - failed.steps, -1));
    share = static_cast<double>(*failed.last_step - *later.resumed_from) /
            static_cast<double>(std::max<std::int64_t>(*failed.last_step - first, 1));
  }
  return failed.unfinished_seconds +
         (std::clamp(share, 0.0, 1.0) * (failed.seconds.training - failed.unfinished_seconds));
}

}  // namespace stoker::cli
