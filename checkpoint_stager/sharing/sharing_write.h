#pragma once

#include "checkpoint_stager/sharing/stored_part.h"
#include "checkpoint_stager/storage/step_store.h"

namespace stoker::checkpoint {

/// What the write of one part did.
struct WriteTotals {
  Bytes written;
  Bytes shared = {};         ///< The size of the records that it took from an earlier step's files.
  size_t damaged_steps = 0;  ///< How many earlier steps it found to be damaged.
};

/// Stores a rank's part of a step as `StepStore::write_part` does, but shares the files of its last
/// part that mostly hold unchanged tensors. It blocks.
///
/// A file is shared only once it is known to hold the slot's very bytes. If that fails for any
/// reason, the whole part is written, so damage never passes from one step to the next.
Result<WriteTotals> write_sharing(StepStore& store, const Path& folder, const PartName& part,
                                  const std::shared_ptr<const Image>& image, PartHistory& history);

}  // namespace stoker::checkpoint
