#include "services/contracts/checkpoint/piece_map.h"

#include <algorithm>
#include <map>

#include "common/json.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/read_retry.h"

namespace stoker::checkpoint {
namespace {

constexpr std::string_view kPiecesFormat = "stoker-checkpoint-pieces";
constexpr Bytes kMaxPieceMapSize = gibibytes(1);
constexpr uint64_t kMostPiecesInPattern = uint64_t{1} << 24U;
/// The places of a point's coordinates.
constexpr size_t kRankAt = 0;
constexpr size_t kHolderAt = 1;
constexpr size_t kOffsetsAt = 2;

std::vector<uint64_t> stride_between(std::span<const uint64_t> from, std::span<const uint64_t> to) {
  std::vector<uint64_t> stride(from.size());
  std::ranges::transform(to, from, stride.begin(), std::minus());
  return stride;
}

}  // namespace

std::vector<PieceMap::Pattern> PieceMap::fold(std::vector<Pattern> patterns) {
  for (size_t before = SIZE_MAX; patterns.size() < before;) {
    before = patterns.size();
    std::vector<Pattern> folded;
    for (size_t first = 0, end = 1; first < before; first = end++) {
      const auto stride_to = [&](size_t i) {
        return stride_between(patterns[i - 1].first, patterns[i].first);
      };
      const Point stride = end < before ? stride_to(end) : Point();
      while (end < before && patterns[end].repeats == patterns[first].repeats &&
             stride_to(end) == stride) {
        ++end;
      }
      folded.push_back(std::move(patterns[first]));
      if (end - first > 1) {
        folded.back().repeats.push_back({end - first, stride});
      }
    }
    patterns = std::move(folded);
  }
  return patterns;
}

std::vector<PieceMap::Pattern> PieceMap::find_patterns(const Contents& contents,
                                                       std::span<const Contents::Piece> pieces) {
  std::map<Shape, std::vector<Pattern>> by_sizes;
  std::optional<uint32_t> last_holder;
  for (const Contents::Piece piece : pieces) {
    const Item& item = contents.item(piece);
    // An empty piece matters only if it is a value's first, which describes the value.
    const bool is_first = std::exchange(last_holder, piece.holder) != piece.holder;
    if ((item.per_rank && piece.holder == piece.rank) ||
        (!is_first && element_count(item.piece.sizes) == 0)) {
      continue;
    }
    Point point = {piece.rank, piece.holder};
    point.insert(point.end(), item.piece.offsets.begin(), item.piece.offsets.end());
    by_sizes[item.piece.sizes].push_back({item.piece.sizes, std::move(point)});
  }
  std::vector<Pattern> patterns;
  for (auto& [sizes, alike] : by_sizes) {
    std::ranges::move(fold(std::move(alike)), std::back_inserter(patterns));
  }
  return patterns;
}

std::string PieceMap::encode(const Contents& contents) {
  using Json = nlohmann::json;
  Json keys = Json::array();
  for (const std::vector<Contents::Piece>& pieces : contents.keys()) {
    const Item& item = contents.item(pieces.front());
    Json key = Json::array({item.key, item.per_rank});
    for (const Pattern& pattern : find_patterns(contents, pieces)) {
      Json encoded = Json::array({pattern.sizes, pattern.first});
      for (const Repeat& repeat : pattern.repeats) {
        encoded.push_back(
            Json::array({repeat.count, Shape(repeat.stride.begin(), repeat.stride.end())}));
      }
      key.push_back(std::move(encoded));
    }
    if (key.size() > 2) {
      keys.push_back(std::move(key));
    }
  }
  return encode_document(kPiecesFormat, {{"keys", std::move(keys)}});
}

PieceMap::Pattern PieceMap::decode_pattern(const nlohmann::json& json) {
  Pattern pattern{json.at(0).get<Shape>(), json.at(1).get<Point>()};
  bool is_valid = pattern.first.size() == kOffsetsAt + pattern.sizes.size();
  uint64_t room = kMostPiecesInPattern;
  for (size_t i = 2; i < json.size() && is_valid; ++i) {
    const auto stride = json.at(i).at(1).get<Shape>();  // It may be negative, and then wraps.
    const Repeat repeat{json.at(i).at(0).get<uint64_t>(), Point(stride.begin(), stride.end())};
    is_valid =
        repeat.count > 1 && repeat.count <= room && repeat.stride.size() == pattern.first.size();
    room /= std::max<uint64_t>(repeat.count, 1);
    pattern.repeats.push_back(repeat);
  }
  if (!is_valid) {
    throw std::runtime_error("a pattern of pieces is invalid");
  }
  return pattern;
}

Result<PieceMap> PieceMap::decode(std::string_view text) {
  PieceMap map;
  STOKER_TRY(decode_document(text, kPiecesFormat, [&](const nlohmann::json& json) {
    for (const nlohmann::json& encoded : json.at("keys")) {
      Key& key = map.keys_[encoded.at(0).get<std::string>()];
      key.per_rank = encoded.at(1).get<bool>();
      for (size_t i = 2; i < encoded.size(); ++i) {
        key.patterns.push_back(decode_pattern(encoded.at(i)));
      }
    }
  }));
  return map;
}

Result<PieceMap> PieceMap::read(FileSystem& files, const Path& folder, const SaveInfo& save) {
  const Path path = folder / part_file_name(save, 0, kPieceMapSuffix);
  const Result<std::string> text =
      with_retries([&] { return read_file(files, path, kMaxPieceMapSize); });
  if (!text) {
    const bool is_too_large = text.error().code == Code::kInvalidArgument;
    return is_too_large ? Error{Code::kCorrupt, text.error().message} : text.error();
  }
  Result<PieceMap> map = decode(*text);
  if (!map) {
    return within(path.native(), map.error());
  }
  return map;
}

void PieceMap::visit(const Key& key, uint32_t viewer, const Visitor& visitor) {
  for (const Pattern& pattern : key.patterns) {
    Point point = pattern.first;
    const auto move = [&](const Repeat& repeat, uint64_t times) {
      for (size_t i = 0; i < point.size(); ++i) {
        point[i] += times * repeat.stride[i];
      }
    };
    // The repeats count like the wheels of an odometer.
    std::vector<uint64_t> wheels(pattern.repeats.size());
    for (bool has_more = true; has_more;) {
      if (!key.per_rank || point[kHolderAt] == viewer) {
        visitor(point, pattern.sizes);
      }
      has_more = false;
      for (size_t i = 0; i < wheels.size() && !has_more; ++i) {
        has_more = ++wheels[i] < pattern.repeats[i].count;
        move(pattern.repeats[i], has_more ? 1 : 1 - std::exchange(wheels[i], 0));
      }
    }
  }
}

std::optional<uint32_t> PieceMap::first_rank(const Key& key, uint32_t viewer) {
  std::optional<uint32_t> lowest;
  const auto take = [&](const Point& point, const Shape& /*sizes*/) {
    lowest = std::min(lowest.value_or(UINT32_MAX), static_cast<uint32_t>(point[kRankAt]));
  };
  if (key.per_rank) {
    visit(key, viewer, take);
    return lowest;
  }
  // Within a pattern of a shared key, the ranks only rise.
  for (const Pattern& pattern : key.patterns) {
    take(pattern.first, pattern.sizes);
  }
  return lowest;
}

std::optional<uint32_t> PieceMap::first_rank(const std::string& key, uint32_t viewer) const {
  const auto found = keys_.find(key);
  return found == keys_.end() ? std::nullopt : first_rank(found->second, viewer);
}

std::vector<uint32_t> PieceMap::first_ranks(uint32_t viewer) const {
  std::vector<uint32_t> ranks;
  for (const auto& [name, key] : keys_) {
    if (const std::optional<uint32_t> rank = first_rank(key, viewer)) {
      ranks.push_back(*rank);
    }
  }
  return ranks;
}

std::vector<uint32_t> PieceMap::ranks_within(const std::string& key, uint32_t viewer,
                                             const Box& region) const {
  std::vector<uint32_t> ranks;
  const auto take_if_within = [&](const Point& point, const Shape& sizes) {
    bool reaches = sizes.size() == region.sizes.size();
    for (size_t axis = 0; axis < sizes.size() && reaches; ++axis) {
      const uint64_t start = point[kOffsetsAt + axis];
      reaches = std::cmp_less(start, region.offsets[axis] + region.sizes[axis]) &&
                std::cmp_greater(start + static_cast<uint64_t>(sizes[axis]), region.offsets[axis]);
    }
    if (reaches) {
      ranks.push_back(static_cast<uint32_t>(point[kRankAt]));
    }
  };
  if (const auto found = keys_.find(key); found != keys_.end()) {
    visit(found->second, viewer, take_if_within);
  }
  return ranks;
}

}  // namespace stoker::checkpoint
