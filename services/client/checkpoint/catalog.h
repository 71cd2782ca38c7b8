#pragma once

#include <optional>
#include <span>
#include <vector>

#include "services/contracts/checkpoint/directory_view.h"
#include "services/contracts/checkpoint/steps.h"
#include "services/rpc/channel.h"
#include "stoker/stack.h"

/// Finds checkpoints in storage and in the memory of this node's stager and its peer. None of this
/// starts a stager: one that is not running holds nothing.
namespace stoker::checkpoint {

/// Connects to this node's stager, and returns null if none is running.
std::shared_ptr<rpc::Channel> reach_running_stager(Stack stack);

/// Waits until the stager has ended the writes that it has queued at or under `path`, so that a
/// listing afterwards shows them. Success does not mean that those writes succeeded.
Status await_queued_writes(const Stack& stack, const Path& path);
/// Does the same through an existing connection, or nothing if that is null. `path` must be
/// canonical.
Status await_queued_writes(rpc::Channel* stager, const Path& path);
/// Does the same, unless the writes are all of the directory's owner, which has gone and left its
/// steps whole in this node's memory. It then returns that attempt at once, and otherwise an empty
/// string.
Result<std::string> await_writes_unless_in_memory(rpc::Channel* stager, FileSystem& files,
                                                  const Path& directory);
/// Waits for the write of a save that a job left behind. Fails unless the save is then durable, or
/// another job has gone on in the directory.
Status await_left_step(rpc::Channel* stager, FileSystem& files, const Path& directory,
                       const SaveInfo& save);

/// Lists the directory's steps, both in storage and in memory. A step number appears twice if it is
/// stored and a newer save of it is only in memory.
Result<Listing> list_steps(const Stack& stack, FileSystem& files, const Path& directory);

/// The parts of one save that are in memory.
struct SaveInMemory {
  Step step;
  std::string directory_id;
  std::set<uint32_t> ranks = {};
  std::set<uint32_t> diverged_ranks = {};
  uint32_t rank_of_metrics = UINT32_MAX;
  bool is_behind_storage = false;
};

/// These are the two halves of `list_steps`, with storage listed in between. In that order, a save
/// that commits meanwhile is seen twice, and not missed. `stager` may be null, the paths must be
/// canonical, and `attempt` is the caller's own.
Result<std::vector<SaveInMemory>> list_in_memory(rpc::Channel* stager, const Path& path);
Result<Listing> add_memory(Listing listing, std::span<const SaveInMemory> held,
                           const std::shared_ptr<rpc::Channel>& stager, FileSystem& files,
                           const Path& directory, std::string_view attempt);

/// Returns the checkpoint in the folder `path` itself, whatever the folder is called.
Result<std::optional<Step>> find_step(const Stack& stack, FileSystem& files, const Path& path);

}  // namespace stoker::checkpoint
