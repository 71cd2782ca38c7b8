#pragma once

#include "checkpoint_stager/storage/destination.h"

/// The removals that follow a commit. They touch only files that Stoker or stock DCP wrote. All of
/// these functions block.
namespace stoker::checkpoint {

/// Removes from the destination's folder the files of earlier saves, now that `committed` has
/// replaced them. `replaced` is the save that was committed there before, if any. Other attempts'
/// unfinished files go only if `is_live`, since an attempt that has ended cannot know that they are
/// not its restart's.
Status remove_replaced(const Destination& destination, const SaveInfo& committed,
                       const std::optional<SaveInfo>& replaced, bool is_live);

/// Removes the steps that `steps_to_prune` chooses, checking the claim before each. Their files may
/// stay on disk until `StepStore::empty_trash`. A step that cannot be removed is tried again after
/// the next commit. Returns the listing from which it chose.
Result<Listing> prune(Claim& claim);

/// Records the steps that `steps_to_settle` chooses, so that later listings need not open them.
/// `listing` must have the scope of `scope_for_pruning`, and is made now if it is absent.
Status settle(Claim& claim, std::optional<Listing> listing);

/// Removes the steps that other attempts left incomplete, if the claim still holds.
Status remove_incomplete(Claim& claim);

}  // namespace stoker::checkpoint
