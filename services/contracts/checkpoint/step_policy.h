#pragma once

#include <span>

#include "services/contracts/checkpoint/steps.h"

/// Which steps to restore and which to prune. These functions are pure: they decide from listings
/// alone, and every client and the stager decide through them.
namespace stoker::checkpoint {

/// Puts the most recently saved step first; a rewind counts as saving its step again. A step with
/// no date of Stoker's goes before the first that has a lower number, unless it is known to be
/// older. Incomplete steps go last.
void sort_newest_first(Listing& listing);

/// Whether a lasting rewind has left the step behind.
bool is_abandoned(const Step& step, std::span<const Rewind> rewinds);

/// The time of the newest save or rewind, leaving out those of the attempt `except`. 0 if none.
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

/// The steps to try, best first, given each rank's listing. Every rank gets the same order, with
/// the steps as `rank` listed them. `wanted` asks for that number alone. It fails where trying any
/// could pass over a good step: one is unreadable, is too new, or cannot be dated.
Result<std::vector<Candidate>> steps_to_try(const Path& directory,
                                            std::span<const Listing> listings, uint32_t rank,
                                            std::optional<int64_t> wanted);

/// Whether the later save has NaNs that the earlier one lacks, and so is no substitute for it.
bool adds_nans(const NanSummary& earlier, const NanSummary& later);

/// What a job may remove.
struct Retention {
  uint64_t keep = 0;        ///< How many steps to keep; 0 keeps all.
  uint64_t keep_every = 0;  ///< Multiples of this are never pruned.
  /// The job has seen its attempt's own steps, and the others' up to this time.
  std::string attempt = {};
  uint64_t seen_until = 0;
};

/// The committed steps that the job has seen and that `keep` better ones have replaced, less those
/// that are the last without some NaN.
std::vector<Step> steps_to_prune(const Listing& listing, const Retention& policy);

}  // namespace stoker::checkpoint
