#pragma once

#include "checkpoint_stager/storage/destination.h"

/// What is removed after a commit. None of it touches a file that Stoker or stock DCP did not
/// write, and whatever fails to go is tried again after a later commit. All of this blocks.
namespace stoker::checkpoint {

/// Removes from the destination's folder the files of what `committed` has replaced. Only an
/// attempt that is live can know that other attempts' unfinished files there are dead.
Status remove_replaced(const Destination& destination, const SaveInfo& committed,
                       const std::optional<SaveInfo>& replaced, bool is_live);

/// Takes out of sight what `steps_to_prune` chooses, if the claim still holds.
Status prune(Claim& claim);

/// Removes the steps that other attempts left incomplete, if the claim still holds.
Status remove_incomplete(Claim& claim);

}  // namespace stoker::checkpoint
