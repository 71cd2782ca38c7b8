#pragma once

#include <optional>
#include <vector>

#include "services/contracts/checkpoint/directory_view.h"
#include "services/contracts/checkpoint/steps.h"
#include "services/rpc/channel.h"
#include "stoker/stack.h"

/// Finds checkpoints in storage and in the memory of this node's stager and its peer. None of this
/// starts a stager: one that is not running holds nothing.
namespace stoker::checkpoint {

/// Null if no stager is running.
std::shared_ptr<rpc::Channel> reach_running_stager(Stack stack);

/// Waits until the stager has written what it has queued at or under `path`.
Status await_queued_writes(const Stack& stack, const Path& path);
/// The same through a connection that may be null. The path is canonical.
Status await_queued_writes(rpc::Channel* stager, const Path& path);

/// Every step that a restore could take. A number appears twice if a newer save of it is only
/// staged.
Result<Listing> list_steps(const Stack& stack, FileSystem& files, const Path& directory);
/// The same through a connection that may be null, for the job whose attempt that is. The path is
/// canonical.
Result<Listing> list_steps(const std::shared_ptr<rpc::Channel>& stager, FileSystem& files,
                           const Path& directory, std::string_view attempt);

/// The checkpoint in the folder `path` itself, whatever its name.
Result<std::optional<Step>> find_step(const Stack& stack, FileSystem& files, const Path& path);

}  // namespace stoker::checkpoint
