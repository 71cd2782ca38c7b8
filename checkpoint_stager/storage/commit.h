#pragma once

#include <optional>
#include <vector>

#include "checkpoint_stager/sharing/sharing_write.h"
#include "checkpoint_stager/storage/destination.h"

/// The steps that take a save from its parts to its commit, on any kind of store. All of these
/// functions block.
namespace stoker::checkpoint {

/// Checks that the job may write, and durably stores one rank's part, or the whole of a lone file.
/// A part that is there already is left alone. With `may_share`, a step that comes from a slot
/// shares what is unchanged with the rank's last one.
Result<WriteTotals> write_part(const Destination& destination, const PartName& part,
                               const PartSource& source, bool may_share = false);

/// Where a save stands in storage.
struct CommitStatus {
  enum class State : uint8_t {
    kCommittedNow,  ///< This call committed it.
    kCommitted,     ///< Another stager did it. It may since have been replaced or pruned.
    kSuperseded,    ///< The job has already committed a later save of that step.
    kWaiting,       ///< Parts are missing, or the caller did not allow the commit.
    kRefused,       ///< It can never commit, so its parts may go.
    kFailed,        ///< Nothing has changed, and another stager might still succeed.
    kUncertain,     ///< Storage failed at a point where the step may be visible.
  };

  State state = State::kWaiting;
  std::vector<uint32_t> missing = {};     ///< For `kWaiting`, the ranks whose parts are not there.
  Refusal refusal = {};                   ///< For the last three states, what went wrong.
  std::optional<SaveInfo> replaced = {};  ///< The save that `kCommittedNow` overwrote.
};

/// Finds out where a save stands, on behalf of a rank whose part has been written. If all parts are
/// there and `may_commit` is set, it commits the save durably. Several stagers may do this at the
/// same time, since they write the same bytes.
CommitStatus try_commit(const Destination& destination, const PartName& part, bool may_commit);

/// Commits the listed steps whose parts are all durable. The caller must hold the lease.
Status commit_written_steps(StepStore& store, const Listing& listing);

/// Removes a part of a save that can never commit, unless an earlier stager has committed it.
void discard_part(const Destination& destination, const PartName& part);

}  // namespace stoker::checkpoint
