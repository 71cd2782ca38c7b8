#pragma once

#include "services/client/checkpoint/restore.h"

namespace stoker::checkpoint {

/// What the ranks of a job found in its directory. Ranks that found the same share one listing.
struct JobListings {
  std::vector<Listing> distinct;  ///< In order of the lowest rank that has each.
  uint32_t own = 0;               ///< The position of this rank's.
};

/// Lists the directory for a restore, on all ranks together. Every rank makes the same calls, and
/// each fails on all of them or on none.
///
/// Each rank lists its own node's memory. Rank 0 lists storage for all of them, and another rank
/// does so too only if it does not see the same newest step.
class JobLister {
 public:
  /// Its arguments must outlive it.
  JobLister(Writer& writer, const RestoreHooks& hooks) : writer_(writer), hooks_(hooks) {}

  /// Waits for every rank, and fails on all of them if `own` is an error on any.
  Status on_all_ranks(const Status& own) const;
  /// Lists, and repeats that while a commit by another job makes the ranks disagree. With
  /// `finishes_commit`, a newest step that is only written is committed first, since every rank
  /// would otherwise have to read all of its indexes.
  Result<JobListings> list(const ListingScope& scope, bool finishes_commit);
  /// Has each rank list storage for itself from now on, as it must if they may see different steps.
  void list_separately() { lists_separately_ = true; }

 private:
  [[nodiscard]] const WriterOptions& options() const { return writer_.options(); }
  [[nodiscard]] std::string encode(const Result<Listing>& listing) const;
  Result<JobListings> list_once(const ListingScope& scope, bool finishes_commit) const;
  Result<Listing> list_storage(const ListingScope& scope, bool finishes_commit) const;
  /// Gives every rank the others' listings. `common` is an encoded one that all of them have.
  Result<JobListings> share(Result<Listing> own, const std::string& common) const;

  Writer& writer_;
  const RestoreHooks& hooks_;
  bool lists_separately_ = false;
};

}  // namespace stoker::checkpoint
