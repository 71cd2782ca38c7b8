#pragma once

#include <optional>
#include <vector>

#include "checkpoint_stager/sharing/sharing_write.h"
#include "checkpoint_stager/storage/destination.h"
#include "checkpoint_stager/storage/notices.h"
#include "checkpoint_stager/storage/step_describer.h"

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
    kWaiting,       ///< Parts are missing, or the commit is left to another stager or a later save.
    kRefused,       ///< It can never commit, so its parts may go.
    kFailed,        ///< Nothing has changed, and another stager might still succeed.
    kUncertain,     ///< Storage failed at a point where the step may be visible.
  };

  State state = State::kWaiting;
  /// For `kWaiting`, the ranks whose parts are not there, unless it did not look for them.
  std::optional<std::vector<uint32_t>> missing = {};
  Refusal refusal = {};                   ///< For the last three states, what went wrong.
  std::optional<SaveInfo> replaced = {};  ///< The save that `kCommittedNow` overwrote.
};

/// How much a call of `try_commit` takes upon itself.
struct CommitRole {
  /// If false, it leaves the commit to another stager, at a cost that does not grow with the ranks.
  /// It looks for their parts only if something has gone wrong.
  bool looks_for_parts = true;
  bool may_commit = true;
  /// If given, it commits only in its turn.
  std::optional<CommitTurn::Terms> turn = {};
  /// If given, this describes the step, and so spares the work that it did for the last.
  StepDescriber* describer = nullptr;
};

/// Finds out where a save stands, on behalf of a rank whose part has been written. If all parts are
/// there and `role` allows, it commits the save durably. Several stagers may do this at the same
/// time, since they write the same bytes.
CommitStatus try_commit(const Destination& destination, const PartName& part,
                        const CommitRole& role = {});

/// Commits the listed steps whose parts are all durable. The caller must hold the lease.
Status commit_written_steps(StepStore& store, const Listing& listing);

/// Removes a part of a save that can never commit, unless an earlier stager has committed it.
void discard_part(const Destination& destination, const PartName& part);

}  // namespace stoker::checkpoint
