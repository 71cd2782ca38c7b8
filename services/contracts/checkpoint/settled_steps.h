#pragma once

#include "services/contracts/checkpoint/manifest.h"

/// Reads and changes a directory's record of its settled steps. The record only saves time: without
/// it, a listing opens every step. All of these functions block.
namespace stoker::checkpoint {

/// The old steps of a directory that a listing need not open. Each is committed in a folder named
/// "step-<n>", and every step that was saved after one of them has a higher number than that one.
struct SettledSteps {
  /// This holds only while that attempt is the directory's owner.
  std::string owner = {};
  uint64_t newest_at = 0;             ///< None of them was saved, or rewound to, after this time.
  std::vector<int64_t> numbers = {};  ///< In rising order.
};

/// So many of the newest steps are never settled. As many more are settled together, so that the
/// record is seldom rewritten.
inline constexpr size_t kRecentSteps = 8;

/// Returns no steps if the record is missing or cannot be used, or is not that of `owner`.
Result<SettledSteps> read_settled_steps(FileSystem& files, const Path& directory,
                                        std::string_view owner);
Status write_settled_steps(FileSystem& files, const Path& directory, const SettledSteps& settled);

/// Durably removes the record, unless it is known to have only steps below `step`. Call this before
/// that step is saved or marked as damaged.
Status unsettle(FileSystem& files, const Path& directory, int64_t step);

/// Passes the record from the directory's `owner` to its `successor`, or removes one that is not
/// the owner's. Call this before the owner changes.
Status pass_on_settled_steps(FileSystem& files, const Path& directory, std::string_view owner,
                             const std::string& successor);

}  // namespace stoker::checkpoint
