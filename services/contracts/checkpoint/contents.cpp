#include "services/contracts/checkpoint/contents.h"

#include <algorithm>

#include "common/parallel.h"
#include "services/contracts/checkpoint/nans.h"
#include "services/contracts/checkpoint/tiling.h"

namespace stoker::checkpoint {
namespace {

constexpr uint32_t kIndexesPerBatch = 256;
constexpr unsigned kIndexesInFlight = 8;

std::string describe(const Item& item) {
  const std::string_view scope = item.per_rank ? "per-rank" : "shared";
  return item.is_tensor()
             ? fmt::format("a {} {} tensor of {}", scope, item.dtype->name, to_string(item.shape))
             : fmt::format("a {} value", scope);
}

}  // namespace

Status read_indexes(FileSystem& files, const Path& folder, const SaveInfo& save, IndexDetail detail,
                    const std::function<Status(Part)>& take) {
  for (uint32_t first = 0; first < save.world_size; first += kIndexesPerBatch) {
    std::vector<Part> parts(std::min(kIndexesPerBatch, save.world_size - first));
    const auto read = [&](size_t i, unsigned /*thread*/) -> Status {
      STOKER_ASSIGN(parts[i],
                    read_index(files, folder, save, first + static_cast<uint32_t>(i), detail));
      return {};
    };
    STOKER_TRY(run_parallel(parts.size(), kIndexesInFlight, read));
    for (Part& part : parts) {
      STOKER_TRY(take(std::move(part)));
    }
  }
  return {};
}

void add_to_manifest(const Part& part, Manifest& manifest) {
  if (manifest.save.attempt.empty()) {
    manifest.save = part.save;
  }
  manifest.save.saved_at = std::max(manifest.save.saved_at, part.save.saved_at);
  if (manifest.save.quality.metrics.empty()) {
    manifest.save.quality.metrics = part.save.quality.metrics;
  }
  manifest.size += part.layout.size;
  manifest.has_split_parts = manifest.has_split_parts || part.is_split();
}

Result<Contents> Contents::join(std::vector<Part> parts) {
  Contents contents(static_cast<uint32_t>(parts.size()));
  for (uint32_t rank = 0; rank < parts.size(); ++rank) {
    STOKER_TRY(contents.add(rank, std::move(parts[rank])));
  }
  STOKER_TRY(contents.check_coverage());
  return contents;
}

Result<Contents> Contents::read(FileSystem& files, const Path& folder, const SaveInfo& save) {
  Contents contents(save.world_size);
  STOKER_TRY(read_indexes(files, folder, save, IndexDetail::kAll, [&](Part part) {
    const uint32_t rank = part.rank;
    return contents.add(rank, std::move(part));
  }));
  STOKER_TRY(contents.check_coverage());
  return contents;
}

Status Contents::add(uint32_t rank, Part part) {
  std::vector<Item>& items = (parts_[rank] = std::move(part)).items;
  has_part_[rank] = true;
  const auto order = [](Piece piece) { return std::pair(piece.holder, piece.rank); };
  for (uint32_t index = 0; index < items.size(); ++index) {
    Item& added = items[index];
    const Piece piece{rank, index, added.per_rank ? added.holder.value_or(rank) : 0};
    const auto [position, is_new] = positions_.try_emplace(added.key, keys_.size());
    std::vector<Piece>& pieces = is_new ? keys_.emplace_back() : keys_[position->second];
    if (!pieces.empty() && added.per_rank != item(pieces.front()).per_rank) {
      return check_type(piece, pieces.front());
    }
    const auto same_value = std::ranges::equal_range(pieces, piece.holder, {}, &Piece::holder);
    if (!same_value.empty()) {
      STOKER_TRY(check_type(piece, same_value.front()));
    }
    const auto place = std::ranges::upper_bound(same_value, order(piece), {}, order);
    if (place != same_value.begin()) {
      added.path = decltype(added.path)();  // Paths would be a third of a large job's indexes.
    }
    pieces.insert(place, piece);
  }
  return {};
}

Manifest Contents::manifest() const {
  Manifest manifest{.nans = summarize_nans(parts_)};
  for (const Part& part : parts_) {
    add_to_manifest(part, manifest);
  }
  return manifest;
}

Status Contents::check_type(Piece piece, Piece model) const {
  const Item& one = item(model);
  const Item& other = item(piece);
  if (other.per_rank != one.per_rank || other.kind != one.kind || other.dtype != one.dtype ||
      other.shape != one.shape) {
    return fail(Code::kInvalidArgument, "'{}' is {} on rank {} and {} on rank {}", one.key,
                describe(one), model.rank, describe(other), piece.rank);
  }
  return {};
}

Status Contents::check_coverage() const {
  for (const std::vector<Piece>& pieces : keys_) {
    for (std::span<const Piece> rest = pieces; !rest.empty();) {
      const std::span<const Piece> value =
          std::ranges::equal_range(rest, rest.front().holder, {}, &Piece::holder);
      Tiling tiling;
      for (const Piece piece : value) {
        tiling.add(item(piece).piece);
      }
      const Item& first = item(value.front());
      const Tiling::Verdict verdict = tiling.verdict(first.shape);
      if (verdict == Tiling::Verdict::kGap) {
        return fail(Code::kInvalidArgument, "the {} pieces of '{}' leave a gap in its {}",
                    value.size(), first.key, to_string(first.shape));
      }
      if (verdict == Tiling::Verdict::kOverlap) {
        return fail(Code::kInvalidArgument, "the {} pieces of '{}' overlap", value.size(),
                    first.key);
      }
      rest = rest.subspan(value.size());
    }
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
