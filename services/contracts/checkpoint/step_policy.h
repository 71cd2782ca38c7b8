#pragma once

#include <span>

#include "services/contracts/checkpoint/steps.h"

/// Which steps to restore and which to prune. These functions are pure: they decide from listings
/// alone, and every client and the stager decide through them.
namespace stoker::checkpoint {

/// Sorts the listing's steps, with the most recently saved first. A rewind counts as saving its
/// step again. A step that has no save time, such as one of stock DCP's, goes before the first step
/// with a lower number, unless its files show that it is older. Incomplete steps go last.
void sort_newest_first(Listing& listing);

/// Whether the job was rewound to a lower step after this one was saved.
bool is_abandoned(const Step& step, std::span<const Rewind> rewinds);

/// Returns the time of the newest save or rewind, leaving out those of the attempt `except`. It
/// returns 0 if there is none.
uint64_t latest_change(const Listing& listing, std::string_view except = {});

/// A step that a restore should consider.
struct Candidate {
  Step step;
  /// If set, it cannot be restored, and the job is told why.
  std::optional<Error> problem = {};
};

/// Whether the ranks of a job have listed the same stored steps. They may not have if another job
/// committed one meanwhile.
bool agree_on_storage(std::span<const Listing> listings);

/// Returns the steps that a restore should try, best first, given every rank's listing. Every rank
/// gets the same order, with each step as `rank` itself listed it. If `wanted` is given, only saves
/// of that step are returned.
///
/// It fails if going on might silently pass over a better step, which is when a step is unreadable,
/// is of a newer format, or cannot be put in order with the others.
Result<std::vector<Candidate>> steps_to_try(const Path& directory,
                                            std::span<const Listing> listings, uint32_t rank,
                                            std::optional<int64_t> wanted);

/// Leaves the candidates that are in storage and have a score, with the best score first. Without
/// `ranking`, it takes that of the first candidate that has one. Without `prefers_high`, it takes
/// the direction of the first that was ranked by the same metric. Fails if none is left.
Result<std::vector<Candidate>> best_scores_first(const Path& directory,
                                                 std::vector<Candidate> candidates,
                                                 std::optional<Ranking> ranking,
                                                 std::optional<bool> prefers_high);

/// Whether the later save has NaNs that the earlier one lacks, and so is no substitute for it.
bool adds_nans(const NanSummary& earlier, const NanSummary& later);

/// Which steps a job keeps, and which it has the right to remove.
struct Retention {
  uint64_t keep = 0;        ///< How many steps to keep; 0 keeps all.
  uint64_t keep_every = 0;  ///< Multiples of this are never pruned.
  /// A job may remove only steps that it has seen. Those are the steps of its own `attempt`, and
  /// other attempts' steps that were saved no later than `seen_until`.
  std::string attempt = {};
  uint64_t seen_until = 0;
  /// The `keep_best` steps with the best scores by this ranking are kept as well.
  std::optional<Ranking> ranking = {};
  uint64_t keep_best = 0;
};

/// Returns the committed steps to remove: those that the job has seen, and that rank below `keep`
/// better ones. The last step from before a tensor got NaNs is always kept, and so are the best.
std::vector<Step> steps_to_prune(const Listing& listing, const Retention& policy);

/// Returns the scope of a listing that has every step which that policy may prune.
ListingScope scope_for_pruning(const Retention& policy);

/// Returns a new record of the directory's settled steps, if enough steps have become old since the
/// last. Steps that are now kept for their scores or for their lack of NaNs are not settled. If
/// those go, omitting the settled steps may have a few others kept in their place, and never fewer.
std::optional<SettledSteps> steps_to_settle(const Listing& listing, const Retention& policy);

}  // namespace stoker::checkpoint
