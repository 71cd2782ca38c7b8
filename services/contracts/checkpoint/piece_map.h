#pragma once

#include <functional>
#include <unordered_map>

#include "services/contracts/checkpoint/contents.h"

namespace stoker::checkpoint {

/// Says which ranks' parts hold which pieces of each key of a save, so that a reader need not open
/// every index. Pieces that follow a pattern are stored as that pattern, so with any usual sharding
/// its size does not grow with the ranks. It leaves out the pieces of a rank's own values that the
/// rank wrote itself. Immutable.
///
/// A reader takes it only as advice on which indexes to open.
class PieceMap {
 public:
  /// Returns the text of the map of a whole save. It depends only on the ranks' plans.
  static std::string encode(const Contents& contents);
  /// Reads the map of a save in that folder. It fails as `read_manifest` does.
  static Result<PieceMap> read(FileSystem& files, const Path& folder, const SaveInfo& save);
  static Result<PieceMap> decode(std::string_view text);

  /// Returns the lowest rank with a piece of the key as `viewer` sees it, if there is one.
  [[nodiscard]] std::optional<uint32_t> first_rank(const std::string& key, uint32_t viewer) const;
  /// The same for every key. A rank may appear more than once.
  [[nodiscard]] std::vector<uint32_t> first_ranks(uint32_t viewer) const;
  /// Returns the ranks whose pieces of the key reach into `region`.
  [[nodiscard]] std::vector<uint32_t> ranks_within(const std::string& key, uint32_t viewer,
                                                   const Box& region) const;

 private:
  /// A piece's rank, its holder, and then its offsets. Sums of these may wrap around.
  using Point = std::vector<uint64_t>;
  struct Repeat {
    uint64_t count = 0;
    Point stride;
    friend bool operator==(const Repeat&, const Repeat&) = default;
  };
  /// Pieces of one size. Each repeat multiplies all that the earlier ones have made.
  struct Pattern {
    Shape sizes;
    Point first;
    std::vector<Repeat> repeats = {};
  };
  struct Key {
    bool per_rank = false;
    std::vector<Pattern> patterns = {};
  };
  using Visitor = std::function<void(const Point& point, const Shape& sizes)>;

  static std::vector<Pattern> find_patterns(const Contents& contents,
                                            std::span<const Contents::Piece> pieces);
  static std::vector<Pattern> fold(std::vector<Pattern> patterns);
  static Pattern decode_pattern(const nlohmann::json& json);
  static void visit(const Key& key, uint32_t viewer, const Visitor& visitor);
  static std::optional<uint32_t> first_rank(const Key& key, uint32_t viewer);

  std::unordered_map<std::string, Key> keys_;
};

}  // namespace stoker::checkpoint
