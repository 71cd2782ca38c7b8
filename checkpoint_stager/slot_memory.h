#pragma once

#include <memory>

#include "services/client/checkpoint/slot.h"

namespace stoker::checkpoint {

/// A slot with every page in place, locked if that is allowed. Slow. `OutOfMemory`, with the bytes
/// needed and available, if the host lacks them: touching them would call the OOM killer.
Result<std::shared_ptr<const Slot>> make_slot(uint64_t id, Bytes capacity);

/// A slot that an earlier stager made, with its contents.
Result<std::shared_ptr<const Slot>> adopt_slot(uint64_t id, Fd memory);

}  // namespace stoker::checkpoint
