#pragma once

#include <span>

#include "checkpoint_stager/sharing/expected_file.h"

namespace stoker::checkpoint {

/// Finds the committed steps in which that rank's part uses one of the `suspects` and the stored
/// bytes fail their checksum. Marks each as damaged, logs it, and returns their number. It blocks.
///
/// Each step's own file is read, so it does not matter whether steps share by links or by copies. A
/// step that cannot be read is left alone.
size_t mark_damaged_steps(FileSystem& files, const Path& directory, uint32_t rank,
                          std::span<const ExpectedFile::Entry> suspects);

}  // namespace stoker::checkpoint
