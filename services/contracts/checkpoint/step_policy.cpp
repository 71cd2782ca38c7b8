#include "services/contracts/checkpoint/step_policy.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <tuple>

#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/settled_steps.h"

namespace stoker::checkpoint {
namespace {

constexpr size_t kStepsNamed = 10;

using Identity = std::tuple<int64_t, std::string, std::string, uint64_t>;

/// Identifies a step across the ranks' listings. Ranks may reach one directory by different paths,
/// so this uses the name of the step's folder and not its whole path.
Identity identity_of(const Step& step) {
  return {step.save.step, step.path.filename(), step.save.attempt, step.save.sequence};
}

bool is_foreign(const Step& step) { return step.status == StepStatus::kForeign; }

/// Returns when the step was saved, or last rewound to. A step of stock DCP's has a date only if it
/// has been rewound to.
std::optional<uint64_t> date_of(const Step& step, std::span<const Rewind> rewinds) {
  if (!step.readable() && !is_foreign(step)) {
    return std::nullopt;
  }
  const uint64_t saved_at = is_foreign(step) ? step.modified_at : step.save.saved_at;
  std::optional<uint64_t> date = is_foreign(step) ? std::nullopt : std::optional(saved_at);
  for (const Rewind& rewind : rewinds) {
    if (rewind.step == step.save.step && rewind.at >= date.value_or(saved_at)) {
      date = rewind.at;
    }
  }
  return date;
}

/// Returns the line of history that leads to the newest save, from that one back. It leaves out the
/// incomplete steps, and those that the job left behind by rewinding or by saving a lower step.
std::vector<const Step*> history_of(const Listing& listing) {
  std::vector<const Step*> history;
  int64_t lowest = INT64_MAX;
  for (const Step& step : listing.steps) {
    if (step.save.step > lowest || is_abandoned(step, listing.rewinds) ||
        step.status == StepStatus::kIncomplete) {
      continue;
    }
    history.push_back(&step);
    if (date_of(step, listing.rewinds)) {
      lowest = step.save.step;
    }
  }
  return history;
}

/// Returns the steps, best first: the line of history, and then the rest.
std::vector<const Step*> best_first(const Listing& listing) {
  const std::vector<const Step*> history = history_of(listing);
  std::vector<const Step*> steps = history;
  for (const Step& step : listing.steps) {
    if (!std::ranges::binary_search(history, &step)) {
      steps.push_back(&step);
    }
  }
  return steps;
}

/// Whether stock DCP wrote its step after Stoker saved `ours`. File times alone would mislead,
/// since copying a directory renews them. A copy gives both steps' files about the same time, long
/// after `ours` was saved, so the gap between the files must exceed that delay.
bool was_written_after(const Step& stock, const Step& ours) {
  return ours.modified_at != 0 && stock.modified_at > ours.modified_at &&
         stock.modified_at - ours.modified_at >
             ours.modified_at - std::min(ours.modified_at, ours.save.saved_at);
}

/// Fails if stock DCP wrote a lower step after the newest of Stoker's. Either may be the one meant.
Status check_stock_order(const Path& directory, const Listing& listing) {
  const auto ours = std::ranges::find_if(listing.steps, &Step::readable);
  for (auto other = ours; other != listing.steps.end(); ++other) {
    if (is_foreign(*other) && was_written_after(*other, *ours) &&
        other->modified_at > latest_change(listing)) {
      return fail(Code::kInvalidArgument,
                  "stock DCP wrote {} after {} was saved, and its step is no higher; pass step= to "
                  "choose, or run `stoker checkpoint rewind {} STEP`",
                  other->path, ours->path, directory);
    }
  }
  return {};
}

/// Every step that any rank listed. If some rank did not list a step as complete, `missed_by` has
/// the first such rank.
struct MergedListing {
  Listing listing;
  std::map<Identity, uint32_t> missed_by;
};

MergedListing merge_listings(std::span<const Listing> listings) {
  std::map<Identity, std::pair<Step, std::set<uint32_t>>> found;
  for (uint32_t rank = 0; rank < listings.size(); ++rank) {
    for (const Step& step : listings[rank].steps) {
      auto& [first, ranks] =
          found.try_emplace(identity_of(step), step, std::set<uint32_t>()).first->second;
      if (step.status != StepStatus::kIncomplete) {
        ranks.insert(rank);
      }
      // If any rank could not read the step, all must treat it as unreadable.
      if (first.status == StepStatus::kIncomplete || step.status == StepStatus::kUnreadable) {
        first = step;
      }
    }
  }
  MergedListing all{.listing = {.rewinds = listings.front().rewinds}};
  for (auto& [identity, seen] : found) {
    uint32_t rank = 0;
    while (seen.second.contains(rank)) {
      ++rank;
    }
    if (rank < listings.size()) {
      all.missed_by[identity] = listings[rank].rank.value_or(rank);
    }
    all.listing.steps.push_back(std::move(seen.first));
  }
  sort_newest_first(all.listing);
  return all;
}

/// Returns why the step should not be restored, if there is a reason.
std::optional<Error> problem_of(const Step& step, const MergedListing& all, bool is_wanted) {
  if (step.status == StepStatus::kIncomplete) {
    return step.problem.value_or(fail(Code::kNotFound, "{} was never completed", step.path));
  }
  if (step.problem) {
    return step.problem;
  }
  if (const auto missed = all.missed_by.find(identity_of(step)); missed != all.missed_by.end()) {
    return fail(Code::kCorrupt, "rank {} cannot see {}; all ranks must share the directory",
                missed->second, step.path);
  }
  const std::vector<Rewind>& rewinds = all.listing.rewinds;
  const bool was_chosen = !rewinds.empty() && rewinds.back().step == step.save.step &&
                          rewinds.back().at > step.save.saved_at;
  // A number that names both a diverged save and a sound one means the sound one.
  const auto is_sound_twin = [&](const Step& other) {
    return other.save.step == step.save.step && (other.readable() || is_foreign(other)) &&
           !other.nans.has_diverged && !other.is_known_damaged;
  };
  const bool has_twin =
      step.nans.has_diverged && std::ranges::any_of(all.listing.steps, is_sound_twin);
  if (has_twin || (step.nans.has_diverged && !is_wanted && !was_chosen)) {
    return fail(Code::kCorrupt,
                "{} has diverged: most of an optimizer's parameters have NaNs; to restore it all "
                "the same, {}pass step={}",
                step.path, has_twin ? "open that folder and " : "", step.save.step);
  }
  return std::nullopt;
}

Error no_such_step(const Path& directory, const Listing& listing, int64_t wanted) {
  std::set<int64_t> numbers;
  for (const Step& step : listing.steps) {
    if (step.status != StepStatus::kIncomplete) {
      numbers.insert(step.save.step);
    }
  }
  while (numbers.size() > kStepsNamed) {
    numbers.erase(numbers.begin());
  }
  return fail(Code::kNotFound, "{} has no complete step {}; it has {}", directory, wanted,
              numbers.empty() ? "none" : fmt::to_string(fmt::join(numbers, ", ")));
}

/// Picks the steps that a job might go back to after NaNs appear. `steps` are sorted best first. It
/// picks the best step of all, the best that has not diverged, the best with no NaNs, and for each
/// tensor with NaNs the best step in which that tensor has none.
std::set<const Step*> last_before_nans(std::span<const Step* const> steps) {
  std::set<const Step*> kept;
  std::optional<std::vector<uint32_t>> keys_in_all;
  bool has_sound = false;
  bool has_clean = false;
  for (const Step* step : steps) {
    if (step->is_known_damaged) {
      continue;
    }
    const NanSummary& nans = step->nans;
    std::vector<uint32_t> still;
    std::ranges::set_intersection(keys_in_all.value_or(nans.keys), nans.keys,
                                  std::back_inserter(still));
    if (still != keys_in_all || (!has_sound && !nans.has_diverged) ||
        (!has_clean && nans.keys.empty())) {
      kept.insert(step);
    }
    // Keep looking past a link, which another run may prune, and past a step that was never
    // searched for NaNs, which may have some.
    if (step->is_link || !nans.is_known) {
      continue;
    }
    keys_in_all = std::move(still);
    has_sound = has_sound || !nans.has_diverged;
    has_clean = has_clean || nans.keys.empty();
  }
  return kept;
}

/// Picks the steps with the best scores. Of two that score alike, the one listed first wins.
std::set<const Step*> best_scoring(std::span<const Step* const> steps,
                                   std::span<const Rewind> rewinds, const Retention& policy) {
  std::multimap<double, const Step*> by_score;
  for (const Step* step : steps) {
    const auto score = policy.ranking ? step->save.quality.score(*policy.ranking) : std::nullopt;
    if (score && !step->is_known_damaged && !step->nans.has_diverged &&
        !is_abandoned(*step, rewinds)) {
      by_score.emplace(*score, step);
    }
  }
  std::set<const Step*> kept;
  std::set<int64_t> counted;
  for (auto next = by_score.begin(); next != by_score.end() && counted.size() < policy.keep_best;
       ++next) {
    kept.insert(next->second);
    // A link is kept but not counted, since the run that owns its files may prune them.
    if (!next->second->is_link) {
      counted.insert(next->second->save.step);
    }
  }
  return kept;
}

bool is_milestone(int64_t step, const Retention& policy) {
  return policy.keep_every != 0 && static_cast<uint64_t>(step) % policy.keep_every == 0;
}

/// Returns the committed steps that the job has seen, best first.
std::vector<const Step*> seen_steps(const Listing& listing, const Retention& policy) {
  std::vector<const Step*> steps = best_first(listing);
  std::erase_if(steps, [&](const Step* step) {
    return step->status != StepStatus::kCommitted ||
           (step->save.attempt != policy.attempt && step->save.saved_at > policy.seen_until);
  });
  return steps;
}

/// Picks the steps that are kept for what they hold, however old they are.
std::set<const Step*> protected_among(std::span<const Step* const> steps, const Listing& listing,
                                      const Retention& policy) {
  std::set<const Step*> kept = last_before_nans(steps);
  kept.merge(best_scoring(steps, listing.rewinds, policy));
  return kept;
}

}  // namespace

void sort_newest_first(Listing& listing) {
  std::vector<Step>& steps = listing.steps;
  const auto date = [&](const Step& step) { return date_of(step, listing.rewinds); };
  std::ranges::sort(steps, std::greater(), [&](const Step& step) {
    return std::tuple(date(step), step.status != StepStatus::kIncomplete, step.save.step,
                      step.save.saved_at, std::cref(step.path.native()).get());
  });
  auto place = steps.begin();
  for (auto undated = steps.begin(); undated != steps.end(); ++undated) {
    if (!date(*undated) && undated->status != StepStatus::kIncomplete) {
      place = std::find_if(place, undated, [&](const Step& step) {
        const bool is_older = undated->modified_at != 0 && undated->modified_at < date(step);
        return step.save.step < undated->save.step && !is_older;
      });
      std::rotate(place, undated, undated + 1);
    }
  }
}

bool is_abandoned(const Step& step, std::span<const Rewind> rewinds) {
  const std::optional<uint64_t> date = date_of(step, rewinds);
  return (date || is_foreign(step)) && std::ranges::any_of(rewinds, [&](const Rewind& rewind) {
           return step.save.step > rewind.step && date.value_or(step.modified_at) <= rewind.at;
         });
}

uint64_t latest_change(const Listing& listing, std::string_view except) {
  uint64_t latest = 0;
  for (const Step& step : listing.steps) {
    latest = step.save.attempt == except ? latest : std::max(latest, step.save.saved_at);
  }
  for (const Rewind& rewind : listing.rewinds) {
    latest = rewind.attempt == except ? latest : std::max(latest, rewind.at);
  }
  return latest;
}

bool agree_on_storage(std::span<const Listing> listings) {
  const auto stored = [](const Listing& listing) {
    std::set<Identity> identities;
    for (const Step& step : listing.steps) {
      if (step.status == StepStatus::kCommitted || step.status == StepStatus::kWritten) {
        identities.insert(identity_of(step));
      }
    }
    return identities;
  };
  const std::set<Identity> first = stored(listings.front());
  return std::ranges::all_of(listings.subspan(1), [&](const Listing& listing) {
    return stored(listing) == first && listing.rewinds == listings.front().rewinds;
  });
}

Result<std::vector<Candidate>> steps_to_try(const Path& directory,
                                            std::span<const Listing> listings, uint32_t rank,
                                            std::optional<int64_t> wanted) {
  const MergedListing all = merge_listings(listings);
  std::map<Identity, const Step*> own;
  for (const Step& step : listings[rank].steps) {
    own[identity_of(step)] = &step;
  }
  std::vector<Candidate> candidates;
  for (const Step* step : best_first(all.listing)) {
    if (wanted ? step->save.step != *wanted || step->status == StepStatus::kIncomplete
               : is_abandoned(*step, all.listing.rewinds)) {
      continue;
    }
    // Its date is not known, so it may be the newest. A job that went on from another step could
    // overwrite it.
    if (step->status == StepStatus::kUnreadable) {
      return within(fmt::format("cannot tell what step {} holds", step->save.step), *step->problem);
    }
    if (step->problem && step->problem->code == Code::kUnsupported) {
      return *step->problem;
    }
    const auto as_listed = own.find(identity_of(*step));
    candidates.push_back({as_listed == own.end() ? *step : *as_listed->second,
                          problem_of(*step, all, wanted.has_value())});
  }
  if (wanted && candidates.empty()) {
    return no_such_step(directory, all.listing, *wanted);
  }
  if (!wanted) {
    STOKER_TRY(check_stock_order(directory, all.listing));
  }
  if (candidates.empty() && !all.listing.steps.empty()) {
    return fail(Code::kCorrupt,
                "a rewind has abandoned every step that {} still holds; pass step= to restore one",
                directory);
  }
  return candidates;
}

Result<std::vector<Candidate>> best_scores_first(const Path& directory,
                                                 std::vector<Candidate> candidates,
                                                 std::optional<Ranking> ranking,
                                                 std::optional<bool> prefers_high) {
  // Ranks on different nodes may know different metrics for a step that is only in memory.
  std::erase_if(candidates,
                [](const Candidate& each) { return each.step.status == StepStatus::kStaged; });
  for (const Candidate& each : candidates) {
    if (const std::optional<Ranking>& saved = each.step.save.quality.ranking;
        saved && (!ranking || ranking->metric == saved->metric)) {
      ranking = {saved->metric, prefers_high.value_or(saved->prefers_high)};
      break;
    }
  }
  if (!ranking && !candidates.empty()) {
    return fail(Code::kInvalidArgument,
                "the steps in {} do not say how to rank them; give the Checkpointer a metric",
                directory);
  }
  const auto score = [&](const Candidate& each) { return each.step.save.quality.score(*ranking); };
  // A step whose manifest is damaged may have been the best, so it stays for the job to be told.
  const auto is_damaged = [](const Candidate& each) {
    return each.step.status == StepStatus::kDamaged;
  };
  std::erase_if(candidates,
                [&](const Candidate& each) { return !score(each) && !is_damaged(each); });
  if (candidates.empty()) {
    return fail(Code::kNotFound, "{} has no stored step with a number for {}", directory,
                ranking ? fmt::format("the metric '{}'", ranking->metric) : "any metric");
  }
  std::ranges::stable_sort(candidates, {}, score);
  return candidates;
}

bool adds_nans(const NanSummary& earlier, const NanSummary& later) {
  return !std::ranges::includes(earlier.keys, later.keys) ||
         (later.has_diverged && !earlier.has_diverged);
}

std::vector<Step> steps_to_prune(const Listing& listing, const Retention& policy) {
  const std::vector<const Step*> history = history_of(listing);
  const std::vector<const Step*> steps = seen_steps(listing, policy);
  const std::set<const Step*> protected_steps = protected_among(steps, listing, policy);
  std::vector<Step> pruned;
  std::set<int64_t> better;
  const Step* previous = nullptr;
  for (const Step* step : steps) {
    // Just before a step is saved again with NaNs, its earlier save is copied to a second folder.
    // The original is about to be replaced, so it is no reason to prune the copy.
    const bool is_copy = previous != nullptr && previous->save.step == step->save.step &&
                         previous->save.same_save(step->save);
    previous = step;
    // The omitted steps are in the line of history, where a higher step is a better one.
    const std::vector<int64_t>& omitted = listing.omitted;
    const size_t better_omitted =
        std::ranges::binary_search(history, step)
            ? static_cast<size_t>(omitted.end() -
                                  std::ranges::upper_bound(omitted, step->save.step))
            : omitted.size();
    if (policy.keep != 0 && better.size() + better_omitted >= policy.keep &&
        !is_milestone(step->save.step, policy) && !is_copy && !protected_steps.contains(step)) {
      pruned.push_back(*step);
    }
    // A link does not count toward `keep`, since the run that owns its files may prune them at any
    // time. Nor does a damaged step.
    if (!step->is_link && !step->is_known_damaged) {
      better.insert(step->save.step);
    }
  }
  return pruned;
}

ListingScope scope_for_pruning(const Retention& policy) {
  return {ListingScope::Depth::kFolders, [policy](int64_t step, size_t higher_steps) {
            return policy.keep == 0 || higher_steps < policy.keep || is_milestone(step, policy);
          }};
}

std::optional<SettledSteps> steps_to_settle(const Listing& listing, const Retention& policy) {
  const std::vector<const Step*> history = history_of(listing);
  const std::vector<const Step*> seen = seen_steps(listing, policy);
  const std::set<const Step*> protected_steps = protected_among(seen, listing, policy);
  std::set<int64_t> pruned;
  for (const Step& step : steps_to_prune(listing, policy)) {
    pruned.insert(step.save.step);
  }
  SettledSteps settled{policy.attempt, listing.settled.newest_at, listing.omitted};
  size_t sound_steps = 0;
  size_t added = 0;
  int64_t lowest = INT64_MAX;
  for (const Step* step : seen) {
    if (!std::ranges::binary_search(history, step)) {
      break;
    }
    const int64_t number = step->save.step;
    const bool is_sound = number < std::exchange(lowest, number) && !step->is_link &&
                          !step->is_known_damaged &&
                          step->path.filename() == step_directory_name(number);
    // A step that follows one which is not in the line of history may be what left that one behind,
    // so listings must go on showing it.
    const Step* const older = step == &listing.steps.back() ? nullptr : std::next(step);
    const bool follows_history = older == nullptr || older->status == StepStatus::kIncomplete ||
                                 (older->readable() && std::ranges::binary_search(history, older));
    if (is_sound && ++sound_steps > kRecentSteps && follows_history &&
        !protected_steps.contains(step) && !pruned.contains(number)) {
      settled.numbers.push_back(number);
      settled.newest_at = std::max(settled.newest_at, *date_of(*step, listing.rewinds));
      added += static_cast<size_t>(!std::ranges::binary_search(listing.settled.numbers, number));
    }
  }
  std::ranges::sort(settled.numbers);
  return added >= kRecentSteps ? std::optional(settled) : std::nullopt;
}

}  // namespace stoker::checkpoint
