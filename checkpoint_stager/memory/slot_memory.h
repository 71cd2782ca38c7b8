#pragma once

#include <memory>

#include "services/contracts/checkpoint/slot.h"

namespace stoker::checkpoint {

/// A slot with every page in place, locked if that is allowed. It is slow. The caller must have
/// made sure that there is room, since touching pages that there is none for calls the OOM killer.
Result<std::shared_ptr<const Slot>> make_slot(uint64_t id, Bytes capacity);

/// A slot that an earlier stager made, with its contents.
Result<std::shared_ptr<const Slot>> adopt_slot(uint64_t id, Fd memory);

/// Has the slot's pages freed when this process is done with it, even if a trainer or its children
/// still map it. Otherwise they stay for a client that may hand them to another stager.
void free_when_unused(const std::shared_ptr<const Slot>& slot);

}  // namespace stoker::checkpoint
