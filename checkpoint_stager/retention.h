#pragma once

#include <optional>
#include <string>

#include "checkpoint_stager/destination.h"
#include "services/client/checkpoint/steps.h"

/// What is removed after a commit. None of it touches a file that Stoker or stock DCP did not
/// write, and whatever fails to go is tried again after a later commit.
namespace stoker::checkpoint {

struct Retention {
  uint64_t keep = 0;        ///< 0 keeps all.
  uint64_t keep_every = 0;  ///< Multiples of this are never pruned.
};

/// Takes the steps out of sight, durably. `empty_trash` does the slow part.
Status prune(FileSystem& files, const Path& directory, Retention policy);
Status empty_trash(FileSystem& files, const Path& directory);

/// Removes from a step's directory the files of what `committed` has replaced. Only a live
/// attempt can know that other attempts' unfinished files are dead.
Status remove_replaced(FileSystem& files, const Path& step_directory, const SaveInfo& committed,
                       const std::optional<SaveInfo>& replaced, bool is_live);

/// Removes the steps that other attempts left incomplete. `attempt` must hold the claim.
Status remove_abandoned(FileSystem& files, const Path& directory, const std::string& attempt);

}  // namespace stoker::checkpoint
