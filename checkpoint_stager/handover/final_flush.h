#pragma once

#include "checkpoint_stager/memory/slot_pool.h"
#include "checkpoint_stager/save/attempt_table.h"

/// What a stager does before it stops, so that no step is silently lost with its memory.
namespace stoker::checkpoint {

/// Saves that are meant for storage and are still only in memory.
using Unwritten = std::vector<std::shared_ptr<StagedSave>>;

/// Writes every job's newest step, and calls `done` on the loop with those that storage would not
/// take. While an object store is away, it keeps trying until the deadline.
void flush_everything(StagerContext& context, SlotPool& pool, AttemptTable& attempts,
                      Deadline deadline, const std::function<void(const Unwritten&)>& done);

/// Lists the saves' paths, for a message.
std::string describe(const Unwritten& saves);

/// As a last resort, writes each save under `folder` on this host's own disk, as
/// `<attempt>/step-<n>`, and logs where it went. It blocks.
void write_local_copies(StagerContext& context, const Unwritten& saves, const Path& folder);

}  // namespace stoker::checkpoint
