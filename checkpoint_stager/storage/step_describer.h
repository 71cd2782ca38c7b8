#pragma once

#include <optional>
#include <tuple>

#include "checkpoint_stager/storage/dcp_metadata.h"

namespace stoker::checkpoint {

/// The files that a commit adds to the ranks' parts.
struct StepDescription {
  Manifest manifest;
  std::string metadata;   ///< The contents of `.metadata`.
  std::string piece_map;  ///< It is empty for a save of one rank, which needs none.
};

/// Describes a job's saves, one after another. While every rank's part has the `placement` that it
/// had before, the parts are not joined and checked again, and most of their indexes are not
/// parsed. Not thread-safe.
class StepDescriber {
 public:
  /// Reads the indexes of a save in that folder. It fails as `Contents::read` does.
  Result<StepDescription> describe(FileSystem& files, const Path& folder, const SaveInfo& save);
  /// Describes a whole save, and keeps what the next may have in common with it.
  StepDescription describe(const Contents& contents);

 private:
  /// What depends only on the parts' placements.
  struct Placed {
    /// For each rank, its placement and the numbers of its items and files.
    std::vector<std::tuple<std::string, size_t, size_t>> parts = {};
    DcpMetadata metadata;
    std::string piece_map;
    NanSummary nans;
  };

  /// Returns nothing if some part is placed otherwise than it was.
  Result<std::optional<std::vector<Part>>> read_if_placed_alike(FileSystem& files,
                                                                const Path& folder,
                                                                const SaveInfo& save) const;
  [[nodiscard]] StepDescription describe_placed(std::span<const Part> parts) const;

  std::optional<Placed> placed_;
};

}  // namespace stoker::checkpoint
