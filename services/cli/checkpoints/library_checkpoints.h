#pragma once

#include <optional>
#include <vector>

#include "services/client/checkpoint/snapshot.h"

/// The checkpoints that the adapters write in another library's format: a `torch.save` archive, or
/// a folder with a list of its files. docs/formats.md describes the list. They are on a file
/// system, and never in an object store.
namespace stoker::checkpoint {

/// The number of a checkpoint whose name gives none.
inline constexpr int64_t kNoNumber = -1;

/// Returns the checkpoint that `path` is, or else those directly in it, the newest first. Each is
/// given as a step with the number in its name. A file that has no checksums is foreign.
Result<std::vector<Step>> find_library_checkpoints(const Path& path);

/// Reads all of a committed one, and returns what is wrong with it.
std::vector<Error> verify_library_checkpoint(const Path& path, const Progress& progress);

/// Removes one, and only the link if it is a link. A folder is first marked as unfinished.
Status remove_library_checkpoint(const Step& step);

}  // namespace stoker::checkpoint
