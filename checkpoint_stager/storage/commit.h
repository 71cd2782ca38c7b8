#pragma once

#include <optional>
#include <vector>

#include "checkpoint_stager/storage/destination.h"

/// Takes a save from its parts to its commit, on any store. All of this blocks.
namespace stoker::checkpoint {

/// Stores one rank's part, or the whole of a file. A part that is there already is left alone.
Status write_part(const Destination& destination, const PartName& part, const PartSource& source);

/// Where a save stands in storage.
struct CommitStatus {
  enum class State : uint8_t {
    kCommittedNow,
    kCommitted,   ///< Another stager did it. It may since have been replaced or pruned.
    kSuperseded,  ///< It is not needed, since the job's later save of that step was committed
                  ///< first.
    kWaiting,     ///< The parts of `missing` are not there yet.
    kRefused,     ///< It can never commit, so its parts may go.
    kFailed,      ///< Nothing has changed, and another stager might still succeed.
    kUncertain,   ///< Storage failed at a point where the step may be visible.
  };

  State state = State::kWaiting;
  std::vector<uint32_t> missing = {};
  Refusal refusal = {};                   ///< For the last three states.
  std::optional<SaveInfo> replaced = {};  ///< The save that `kCommittedNow` overwrote.
};

/// Looks at a save on behalf of a rank whose part has been written. If all parts are there and
/// `may_commit` is set, it commits the save, durably. Stagers may do this at the same time, since
/// they write the same bytes.
CommitStatus try_commit(const Destination& destination, const PartName& part, bool may_commit);

/// Commits the listed steps whose parts are all durable. The caller must hold the lease.
Status commit_written_steps(StepStore& store, const Listing& listing);

/// Removes a part of a save that can never commit, unless an earlier stager has committed it.
void discard_part(const Destination& destination, const PartName& part);

}  // namespace stoker::checkpoint
