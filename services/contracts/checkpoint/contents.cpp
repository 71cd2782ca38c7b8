#include "services/contracts/checkpoint/contents.h"

#include <algorithm>

#include "services/contracts/checkpoint/nans.h"
#include "services/contracts/checkpoint/tiling.h"

namespace stoker::checkpoint {
namespace {

std::string describe(const Item& item) {
  const std::string_view scope = item.per_rank ? "per-rank" : "shared";
  return item.is_tensor()
             ? fmt::format("a {} {} tensor of {}", scope, item.dtype->name, to_string(item.shape))
             : fmt::format("a {} value", scope);
}

}  // namespace

Result<Contents> Contents::join(std::vector<Part> parts) {
  Contents contents;
  contents.parts_ = std::move(parts);
  for (uint32_t rank = 0; rank < contents.parts_.size(); ++rank) {
    const std::vector<Item>& items = contents.parts_[rank].items;
    for (uint32_t index = 0; index < items.size(); ++index) {
      const auto [at, added] = contents.positions_.emplace(items[index].key, contents.keys_.size());
      if (added) {
        contents.keys_.emplace_back();
      }
      contents.keys_[at->second].push_back(
          {rank, index, items[index].per_rank ? items[index].holder.value_or(rank) : 0});
    }
  }
  for (std::vector<Piece>& pieces : contents.keys_) {
    std::ranges::stable_sort(pieces, {}, &Piece::holder);
    for (std::span<const Piece> rest = pieces; !rest.empty();) {
      const std::span<const Piece> value =
          std::ranges::equal_range(rest, rest.front().holder, {}, &Piece::holder);
      STOKER_TRY(contents.check(value, pieces.front()));
      rest = rest.subspan(value.size());
    }
  }
  return contents;
}

Result<Contents> Contents::read(FileSystem& files, const Path& folder, const SaveInfo& save) {
  std::vector<Part> parts;
  for (uint32_t rank = 0; rank < save.world_size; ++rank) {
    STOKER_ASSIGN(parts.emplace_back(), read_index(files, folder, save, rank));
  }
  return join(std::move(parts));
}

Manifest Contents::manifest() const {
  Manifest manifest{.save = parts_.front().save, .nans = summarize_nans(parts_)};
  for (const Part& part : parts_) {
    manifest.save.saved_at = std::max(manifest.save.saved_at, part.save.saved_at);
    if (manifest.save.quality.metrics.empty()) {
      manifest.save.quality.metrics = part.save.quality.metrics;
    }
    manifest.size += part.layout.size;
    manifest.has_split_parts = manifest.has_split_parts || part.is_split();
  }
  return manifest;
}

Status Contents::check(std::span<const Piece> pieces, Piece first_of_key) const {
  const Item& first = item(pieces.front());
  Tiling tiling;
  for (const Piece piece : pieces) {
    const Item& other = item(piece);
    const bool same_scope = other.per_rank == item(first_of_key).per_rank;
    if (!same_scope || other.kind != first.kind || other.dtype != first.dtype ||
        other.shape != first.shape) {
      const Piece model = same_scope ? pieces.front() : first_of_key;
      return fail(Code::kInvalidArgument, "'{}' is {} on rank {} and {} on rank {}", first.key,
                  describe(item(model)), model.rank, describe(other), piece.rank);
    }
    tiling.add(other.piece);
  }
  const Tiling::Verdict verdict = tiling.verdict(first.shape);
  if (verdict == Tiling::Verdict::kGap) {
    return fail(Code::kInvalidArgument, "the {} pieces of '{}' leave a gap in its {}",
                pieces.size(), first.key, to_string(first.shape));
  }
  if (verdict == Tiling::Verdict::kOverlap) {
    return fail(Code::kInvalidArgument, "the {} pieces of '{}' overlap", pieces.size(), first.key);
  }
  return {};
}

std::span<const Contents::Piece> Contents::find(std::string_view key, uint32_t rank) const {
  const auto at = positions_.find(key);
  if (at == positions_.end()) {
    return {};
  }
  const std::vector<Piece>& pieces = keys_[at->second];
  if (!item(pieces.front()).per_rank) {
    return pieces;
  }
  return std::ranges::equal_range(pieces, rank, {}, &Piece::holder);
}

}  // namespace stoker::checkpoint
