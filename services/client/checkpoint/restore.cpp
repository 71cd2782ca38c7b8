#include "services/client/checkpoint/restore.h"

#include <fmt/format.h>

#include <algorithm>

#include "services/client/checkpoint/job_listings.h"
#include "services/client/job/progress.h"
#include "services/contracts/checkpoint/control_files.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/step_policy.h"
#include "services/object_store/storage.h"
#include "services/rpc/await.h"

namespace stoker::checkpoint {
namespace {

constexpr int kMostListings = 50;
constexpr std::string_view kPartlyOverwritten = "; the state's tensors may be partly overwritten";

/// A job that ended on another node may have left a step that its stager is still writing.
Status await_finishing_writers(const WriterOptions& writer, const std::string& predecessor) {
  LeaseWatch watch(s3::process_storage(), *writer.directory, writer.attempt, predecessor);
  for (const Deadline limit = Deadline::after(writer.commit_timeout); !limit.expired();) {
    STOKER_ASSIGN(const auto observations, watch.observe());
    const auto finishing = std::ranges::find_if(observations, [](const auto& seen) {
      return seen.lease.is_finishing && seen.verdict != LeaseWatch::Verdict::kLapsed;
    });
    if (finishing == observations.end()) {
      break;
    }
    STOKER_TRY(rpc::check_interrupt());
    LeaseWatch::pause(finishing->lease);
  }
  return {};
}

/// One call of `restore_step`.
class Restore {
 public:
  Restore(Writer& writer, const RestoreOptions& options, const RestoreHooks& hooks)
      : writer_(writer), options_(options), hooks_(hooks), lister_(writer, hooks) {}

  Result<RestoreOutcome> run() {
    // A step that is asked for by its number or score could be pruned by the writes that are under
    // way.
    STOKER_TRY(prepare(!options_.chooses_step()));
    STOKER_ASSIGN(const bool agree, agree_on_predecessor());
    if (!agree) {
      STOKER_TRY(prepare(false));
    }
    Result<std::optional<Step>> taken = take_best();
    // A job that is saving may prune a step between its listing and its reading.
    for (int tries = 1; tries < kMostListings && !options_.chooses_step() && !taken &&
                        taken.error().code == Code::kNotFound;
         ++tries) {
      lister_.list_separately();
      taken = take_best();
    }
    if (!taken) {
      return taken.error();
    }
    writer_.note_restore(seen_until_, *taken);
    if (const std::optional<Step>& step = *taken) {
      STOKER_TRY(conclude(*step));
    }
    return outcome(*taken);
  }

 private:
  [[nodiscard]] uint32_t rank() const { return writer_.options().rank; }
  [[nodiscard]] const Path& directory() const { return *writer_.options().directory; }

  /// Waits until every node has written what dead jobs left, or holds all of it in memory.
  Status prepare(bool may_use_memory) {
    return lister_.on_all_ranks([&]() -> Status {
      STOKER_ASSIGN(predecessor_, writer_.prepare_restore(may_use_memory));
      return rank() == 0 ? await_finishing_writers(writer_.options(), predecessor_) : Status();
    }());
  }

  /// The ranks disagree if only some of them run on the node that holds the dead job's steps.
  Result<bool> agree_on_predecessor() const {
    if (writer_.options().world_size == 1) {
      return true;
    }
    STOKER_ASSIGN(const std::vector<std::string> all, hooks_.gather(predecessor_));
    return std::ranges::all_of(all, [&](const std::string& each) { return each == predecessor_; });
  }

  /// Restores the best step that is intact. Returns nothing if there is no checkpoint to restore.
  /// It looks among the recent steps first, and lists the settled ones only if one of those might
  /// be next.
  Result<std::optional<Step>> take_best() {
    if (!options_.best) {
      const auto is_unwanted = [this](int64_t step, size_t) { return step != options_.step; };
      STOKER_ASSIGN(const JobListings recent,
                    list({.may_omit = is_unwanted, .opens_changed = true}));
      std::optional<uint64_t> omitted_until;
      for (const Listing& listing : recent.distinct) {
        if (!listing.omitted.empty()) {
          omitted_until = std::max(omitted_until.value_or(0), listing.settled.newest_at);
        }
      }
      if (!omitted_until) {
        return take_from(recent);
      }
      STOKER_ASSIGN(std::optional<Step> taken, take_recent(recent, *omitted_until));
      if (taken) {
        return taken;
      }
    }
    STOKER_ASSIGN(const JobListings all, list({}));
    return take_from(all);
  }

  Result<JobListings> list(const ListingScope& scope) {
    const bool finishes_commit =
        writer_.options().world_size > 1 && !options_.chooses_step() && predecessor_.empty();
    STOKER_ASSIGN(JobListings listings, lister_.list(scope, finishes_commit));
    for (const Listing& listing : listings.distinct) {
      seen_until_ = std::max(seen_until_, latest_change(listing));
    }
    return listings;
  }

  /// Tries the steps that come first whatever the omitted ones hold, of which none was saved after
  /// `omitted_until`. Returns nothing if that does not decide it.
  Result<std::optional<Step>> take_recent(const JobListings& listings, uint64_t omitted_until) {
    Result<std::vector<Candidate>> candidates =
        steps_to_try(directory(), listings.distinct, listings.own, options_.step);
    if (!candidates || (options_.step && candidates->size() > 1)) {
      return std::nullopt;
    }
    const auto first_in_doubt = std::ranges::find_if(*candidates, [&](const Candidate& each) {
      return !options_.step && each.step.save.saved_at <= omitted_until;
    });
    return try_in_turn(*candidates, static_cast<size_t>(first_in_doubt - candidates->begin()));
  }

  Result<std::optional<Step>> take_from(const JobListings& listings) {
    STOKER_ASSIGN(std::vector<Candidate> candidates,
                  steps_to_try(directory(), listings.distinct, listings.own, options_.step));
    if (options_.best) {
      STOKER_ASSIGN(candidates,
                    best_scores_first(directory(), std::move(candidates), writer_.options().ranking,
                                      options_.prefers_high));
    }
    STOKER_ASSIGN(std::optional<Step> taken, try_in_turn(candidates, candidates.size()));
    // If every step was merely incomplete, the job may start afresh. If one was damaged, starting
    // afresh would hide a loss, so fail.
    if (!taken && std::ranges::any_of(skipped_, [](const Candidate& candidate) {
          return candidate.problem->code == Code::kCorrupt;
        })) {
      return nothing_intact(listings.distinct[listings.own]);
    }
    return taken;
  }

  /// Restores the first intact step among the first `count` candidates, if there is one.
  Result<std::optional<Step>> try_in_turn(std::span<Candidate> candidates, size_t count) {
    skipped_.clear();
    for (auto next = candidates.begin(); next != candidates.first(count).end(); ++next) {
      if (!next->problem) {
        const Status filled = hooks_.fill(next->step);
        if (filled) {
          note_unfinished({next + 1, candidates.end()}, next->step.save.step);
          return next->step;
        }
        if (filled.error().code != Code::kCorrupt) {
          return explain(filled.error());
        }
        has_overwritten_ = !hooks_.only_checks;
        next->problem = filled.error();
        if (rank() == 0) {
          record_damage(s3::process_storage(), next->step, true);
        }
      }
      skipped_.push_back(*next);
    }
    return std::nullopt;
  }

  /// Adds to `skipped_` the incomplete steps that would have been newer than the restored one. They
  /// have no date, so their numbers decide.
  void note_unfinished(std::span<const Candidate> rest, int64_t restored) {
    std::ranges::copy_if(rest, std::back_inserter(skipped_), [&](const Candidate& candidate) {
      return candidate.step.status == StepStatus::kIncomplete &&
             candidate.step.save.step > restored;
    });
  }

  [[nodiscard]] std::string reasons() const {
    std::string text;
    for (const auto& [step, problem] : skipped_) {
      text += fmt::format("\n  step {}: {}", step.save.step, problem->message);
    }
    return text;
  }

  /// Adds to an error that a damaged step was read first. The error alone may say that the state is
  /// unchanged, which is then no longer true.
  [[nodiscard]] Error explain(const Error& error) const {
    if (!has_overwritten_ || error.code == Code::kNotFound || error.code == Code::kCancelled) {
      return error;
    }
    // A transient error keeps its code, since a job may answer `Corrupt` by starting afresh.
    const Code code = error.code == Code::kInvalidArgument ? Code::kCorrupt : error.code;
    return fail(code, "a newer step in {} is damaged, and the next cannot be restored{}:{}\n  {}",
                directory(), kPartlyOverwritten, reasons(), error.message);
  }

  [[nodiscard]] Error nothing_intact(const Listing& listing) const {
    const std::string_view state = has_overwritten_ ? kPartlyOverwritten : "";
    if (!options_.step) {
      return fail(Code::kCorrupt, "no checkpoint in {} is intact{}:{}", directory(), state,
                  reasons());
    }
    std::vector<int64_t> others;
    for (const Step& step : listing.steps) {
      if (step.readable() && step.save.step != *options_.step && others.size() < 10) {
        others.push_back(step.save.step);
      }
    }
    return fail(
        Code::kCorrupt, "cannot restore from {}{}:{}{}", directory(), state, reasons(),
        others.empty() ? ""
        : hooks_.only_checks
            ? fmt::format("\ntry one of [{}]", fmt::join(others, ", "))
            : fmt::format("\nrestore without step= to take the newest intact one, or try [{}]",
                          fmt::join(others, ", ")));
  }

  /// Makes sure that the restored save is in storage, as a rewind requires. It checks the manifest,
  /// since the write from memory may have failed and left an older save of that step there.
  Status store(const Step& restored) const {
    STOKER_TRY(writer_.store_staged(restored.save));
    if (restored.status != StepStatus::kStaged) {
      return {};
    }
    const Result<Manifest> stored =
        read_manifest(s3::process_storage(), directory() / step_directory_name(restored.save.step));
    if (stored && stored->save.same_save(restored.save)) {
      return {};
    }
    if (!stored && stored.error().code != Code::kNotFound) {
      return stored.error();
    }
    return fail(
        Code::kStorageError,
        "step {} was restored from memory, but it could not be stored, so there was no rewind",
        restored.save.step);
  }

  /// Records the rewind, if one was asked for. Otherwise, if the restored step was never committed,
  /// it has the stager finish that, unless the stager is at it already.
  Status conclude(const Step& restored) const {
    if (options_.rewind) {
      STOKER_TRY(lister_.on_all_ranks(store(restored)));
      return lister_.on_all_ranks(rank() == 0 ? writer_.rewind(restored.save.step) : Status());
    }
    if (restored.status == StepStatus::kWritten && restored.path != directory() && rank() == 0 &&
        restored.save.attempt != predecessor_) {
      writer_.finish_commits();
    }
    return {};
  }

  [[nodiscard]] RestoreOutcome outcome(const std::optional<Step>& restored) const {
    RestoreOutcome outcome{.warnings = writer_.take_warnings()};
    if (restored) {
      outcome.step = restored->save.step;
    }
    for (const auto& [step, problem] : skipped_) {
      if (step.status != StepStatus::kIncomplete) {
        outcome.passed_over.push_back(*problem);
      }
      outcome.warnings.push_back(
          fmt::format("skipped step {}: {}", step.save.step, problem->message));
    }
    return outcome;
  }

  Writer& writer_;
  const RestoreOptions& options_;
  const RestoreHooks& hooks_;
  JobLister lister_;
  /// The attempt whose writes this restore does not wait for, or an empty string.
  std::string predecessor_;
  uint64_t seen_until_ = 0;
  bool has_overwritten_ = false;
  std::vector<Candidate> skipped_;
};

}  // namespace

Result<RestoreOutcome> restore_step(Writer& writer, const RestoreOptions& options,
                                    const RestoreHooks& hooks) {
  if (options.rewind && !options.chooses_step()) {
    return fail(Code::kInvalidArgument, "a rewind needs the step to go back to");
  }
  const job::InPhase restoring(job::Phase::kRestoring);
  STOKER_ASSIGN(RestoreOutcome outcome, Restore(writer, options, hooks).run());
  job::note_restored(outcome.step);
  return outcome;
}

}  // namespace stoker::checkpoint
