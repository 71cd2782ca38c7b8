#pragma once

#include <optional>
#include <set>

#include "checkpoint_stager/save/image.h"

namespace stoker::checkpoint {

/// Compares each of a rank's saves with the one before, and makes a warning when a tensor that had
/// no NaNs has some. Not thread-safe.
class NanWarnings {
 public:
  /// Sets the tensors that had NaNs before this rank's first save, by their `key_hash`. It does
  /// nothing once they are known.
  void start_from(std::span<const uint32_t> keys);

  /// Returns the warning, if the save calls for one. `image` must have been scanned.
  std::optional<std::string> compare(const SaveInfo& save, const Image& image);
  /// Does the same for a part that was written through, of which the stager has only the index.
  std::optional<std::string> compare(const Part& part);

 private:
  std::optional<std::string> compare(const SaveInfo& save, std::span<const Item> items,
                                     std::span<const size_t> with_nans, bool has_diverged);

  /// The `key_hash` of each tensor that had NaNs in the previous save. It is absent before a new
  /// run's first save. A NaN that is there from the start is most likely a placeholder, so that
  /// save warns only if it has diverged.
  std::optional<std::set<uint32_t>> keys_;
  uint64_t sequence_ = 0;
  int64_t step_ = -1;
};

}  // namespace stoker::checkpoint
