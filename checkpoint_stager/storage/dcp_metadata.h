#pragma once

#include <string>

#include "services/contracts/checkpoint/contents.h"
#include "services/contracts/checkpoint/pickle_writer.h"

namespace stoker::checkpoint {

/// Makes the contents of `.metadata`, the pickled `torch.distributed.checkpoint.Metadata` by which
/// stock DCP reads a step. DCP has one value for each tensor key, so for a per-rank key it is given
/// the lowest rank's. Immutable.
///
/// It pickles once all that the parts' `placement` covers. For each save it adds the names of the
/// files, and where the values lie.
class DcpMetadata {
 public:
  explicit DcpMetadata(const Contents& contents);

  /// Whether `encode` needs the items of that rank's part, and not only its header.
  [[nodiscard]] bool needs_items_of(uint32_t rank) const;
  /// Returns the pickle for a save whose parts are placed as those of `contents` were.
  [[nodiscard]] std::string encode(std::span<const Part> parts) const;

 private:
  /// For each rank, the memo of the name of its first data file, and last the first free memo.
  std::vector<uint32_t> file_memos_;
  std::vector<Contents::Piece> values_;  ///< The values that DCP is told of, in order of rank.
  PickleWriter placed_;
};

}  // namespace stoker::checkpoint
