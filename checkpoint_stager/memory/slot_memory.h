#pragma once

#include <memory>

#include "services/contracts/checkpoint/slot.h"

namespace stoker::checkpoint {

/// Makes a slot with every page allocated, and locked in RAM if that is allowed. It is slow, so
/// keep it off the loop's thread. The caller must have made sure that there is room, since touching
/// pages for which there is none wakes the OOM killer. The pages are on the NUMA node `node` for as
/// long as that has room. If it is -1, or not one that this process may use, they are on any.
Result<std::shared_ptr<const Slot>> make_slot(uint64_t id, Bytes capacity, int32_t node);

/// Maps a slot that an earlier stager made, and keeps its contents.
Result<std::shared_ptr<const Slot>> adopt_slot(uint64_t id, Fd memory);

/// Has the slot's pages freed when this process drops its last reference, even if a trainer or its
/// children still map them. Without this call they stay, so that a client can hand the slot to
/// another stager. The slot must come from one of the two functions above.
void free_when_unused(const std::shared_ptr<const Slot>& slot);

}  // namespace stoker::checkpoint
