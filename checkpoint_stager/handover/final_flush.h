#pragma once

#include "checkpoint_stager/memory/slot_pool.h"
#include "checkpoint_stager/save/attempt_table.h"

/// What a stager does before it stops, so that no step goes with it unnoticed.
namespace stoker::checkpoint {

using Unwritten = std::vector<std::shared_ptr<StagedSave>>;

/// Writes every job's newest step, and calls `done` on the loop with those that storage would not
/// take. While an object store is away, it keeps trying until the deadline.
void flush_everything(StagerContext& context, SlotPool& pool, AttemptTable& attempts,
                      Deadline deadline, const std::function<void(const Unwritten&)>& done);

/// Names the saves by their paths.
std::string describe(const Unwritten& saves);

/// Writes each save under `folder` on this host's own disk, as `<attempt>/step-<n>`, and logs where
/// it went. It blocks.
void write_local_copies(StagerContext& context, const Unwritten& saves, const Path& folder);

}  // namespace stoker::checkpoint
