#pragma once

#include <optional>
#include <vector>

#include "checkpoint_stager/destination.h"

namespace stoker::checkpoint {

/// Where a save stands in storage.
struct Standing {
  enum class State : uint8_t {
    kCommittedNow,
    kCommitted,     ///< By another stager. It may since have been replaced or pruned.
    kSuperseded,    ///< Not needed: a later save of the same step was committed first.
    kWaiting,       ///< For `missing`.
    kRefused,       ///< It can never commit, so its parts may go.
    kCommitFailed,  ///< Nothing has changed, but another stager might still succeed.
    kUncertain,     ///< Storage failed at a point where the step may be visible.
  };

  State state = State::kWaiting;
  std::vector<uint32_t> missing = {};
  Refusal refusal = {};                   ///< For the last three states.
  std::optional<SaveInfo> replaced = {};  ///< The save that `kCommittedNow` overwrote.
};

/// Looks at a save of which `rank`'s part has been written, and, if `may_commit` and all parts are
/// there, writes `.metadata` and renames the manifest into place. That rename is the commit, and it
/// is durable on return. Stagers may do this at the same time: they write the same bytes.
Standing advance_commit(FileSystem& files, const Destination& destination, const SaveInfo& save,
                        uint32_t rank, bool may_commit);

}  // namespace stoker::checkpoint
