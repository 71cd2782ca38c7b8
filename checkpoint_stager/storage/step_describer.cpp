#include "checkpoint_stager/storage/step_describer.h"

#include <malloc.h>

#include "services/contracts/checkpoint/crc32.h"
#include "services/contracts/checkpoint/piece_map.h"

namespace stoker::checkpoint {

Result<StepDescription> StepDescriber::describe(FileSystem& files, const Path& folder,
                                                const SaveInfo& save) {
  if (placed_ && placed_->parts.size() == save.world_size) {
    STOKER_ASSIGN(const auto parts, read_if_placed_alike(files, folder, save));
    if (parts) {
      return describe_placed(*parts);
    }
  }
  placed_.reset();
  Result<StepDescription> described = [&]() -> Result<StepDescription> {
    STOKER_ASSIGN(const Contents contents, Contents::read(files, folder, save));
    return describe(contents);
  }();
  if (save.world_size > 1) {
    // Many ranks' indexes take gigabytes in small pieces, which malloc would otherwise keep.
    ::malloc_trim(0);
  }
  return described;
}

StepDescription StepDescriber::describe(const Contents& contents) {
  Placed placed{.metadata = DcpMetadata(contents),
                .piece_map = contents.parts().size() > 1 ? PieceMap::encode(contents) : "",
                .nans = contents.manifest().nans};
  for (const Part& part : contents.parts()) {
    placed.parts.emplace_back(part.placement, part.items.size(), part.files.size());
  }
  placed_ = std::move(placed);
  return describe_placed(contents.parts());
}

Result<std::optional<std::vector<Part>>> StepDescriber::read_if_placed_alike(
    FileSystem& files, const Path& folder, const SaveInfo& save) const {
  std::vector<Part> parts;
  bool is_alike = true;
  const Status read =
      read_indexes(files, folder, save, IndexDetail::kHeader, [&](Part part) -> Status {
        const auto& [placement, item_count, file_count] = placed_->parts[part.rank];
        is_alike = !placement.empty() && part.placement == placement;
        if (is_alike && placed_->metadata.needs_items_of(part.rank)) {
          STOKER_ASSIGN(part, read_index(files, folder, save, part.rank));
          is_alike = part.items.size() == item_count;
        }
        is_alike = is_alike && part.files.size() == file_count;
        parts.push_back(std::move(part));
        return is_alike ? Status() : fail(Code::kCancelled, "the rest need not be read");
      });
  if (!is_alike) {
    return std::nullopt;
  }
  STOKER_TRY(read);
  return parts;
}

StepDescription StepDescriber::describe_placed(std::span<const Part> parts) const {
  StepDescription described{.manifest = {.nans = placed_->nans},
                            .metadata = placed_->metadata.encode(parts),
                            .piece_map = placed_->piece_map};
  for (const Part& part : parts) {
    add_to_manifest(part, described.manifest);
  }
  described.manifest.metadata_crc = crc32(described.metadata);
  return described;
}

}  // namespace stoker::checkpoint
