#pragma once

#include <optional>
#include <set>

#include "checkpoint_stager/save/image.h"

namespace stoker::checkpoint {

/// Tells one rank when a tensor that had no NaNs has some. Not thread-safe.
class NanWarnings {
 public:
  /// Gives the `key_hash` of the tensors that had NaNs before this rank's first save.
  void start_from(std::span<const uint32_t> keys);

  /// Returns the warning, if that examined save calls for one.
  std::optional<std::string> compare(const SaveInfo& save, const Image& image);
  /// The same for a part that was written through, which is known only by its index.
  std::optional<std::string> compare(const Part& part);

 private:
  std::optional<std::string> compare(const SaveInfo& save, std::span<const Item> items,
                                     std::span<const size_t> with_nans, bool has_diverged);

  /// Absent in a new run, where a NaN that is there from the start is most likely a placeholder.
  std::optional<std::set<uint32_t>> keys_;
  uint64_t sequence_ = 0;
  int64_t step_ = -1;
};

}  // namespace stoker::checkpoint
