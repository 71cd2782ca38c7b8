#pragma once

#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "services/contracts/checkpoint/manifest.h"

namespace stoker::checkpoint {

/// The indexes of every rank's part of one save, joined by tensor key, so that a reader can find
/// all the pieces of a tensor. It holds no tensor data. A reader that needs only some
/// ranks' parts can add those one by one. Not thread-safe while parts are being added.
class Contents {
 public:
  /// Refers to one item of one rank's part.
  struct Piece {
    uint32_t rank = 0;
    uint32_t index = 0;   ///< The item's position in that part.
    uint32_t holder = 0;  ///< For a per-rank key, the rank whose value it is. Otherwise 0.
  };

  /// Joins `parts`, which must be in order of rank. Fails with `InvalidArgument`, naming the key,
  /// unless the ranks agree on each key's type and shape, and the pieces of each value cover it
  /// exactly once.
  static Result<Contents> join(std::vector<Part> parts);
  /// Reads every rank's index of a save in that folder, and joins them.
  static Result<Contents> read(FileSystem& files, const Path& folder, const SaveInfo& save);

  /// Makes one with no parts yet.
  explicit Contents(uint32_t world_size) : parts_(world_size), has_part_(world_size) {}
  Contents(Contents&&) = default;
  Contents& operator=(Contents&&) = default;
  ~Contents() = default;

  /// Adds a part that it does not have yet, which invalidates what `keys` and `find` have returned.
  /// Fails with `InvalidArgument` if a key's type or shape differs from that in another part.
  Status add(uint32_t rank, Part part);
  [[nodiscard]] bool has_part(uint32_t rank) const { return has_part_[rank]; }
  /// Fails with `InvalidArgument` unless the pieces of each value cover it exactly once.
  [[nodiscard]] Status check_coverage() const;

  /// Returns the save's manifest, except for `metadata_crc`, which the caller must fill in.
  [[nodiscard]] Manifest manifest() const;
  [[nodiscard]] const std::vector<Part>& parts() const { return parts_; }
  /// Returns the pieces of each key, sorted by holder and then by rank. Keys are in order of first
  /// appearance. Only the item of a holder's first piece is sure to have its `path`.
  [[nodiscard]] const std::vector<std::vector<Piece>>& keys() const { return keys_; }
  /// Returns the pieces that make up `key` as `rank` sees it, or none if there is no such key.
  [[nodiscard]] std::span<const Piece> find(std::string_view key, uint32_t rank) const;

  [[nodiscard]] const Item& item(Piece piece) const {
    return parts_[piece.rank].items[piece.index];
  }
  [[nodiscard]] const Record& record(Piece piece) const {
    return parts_[piece.rank].layout.records[piece.index];
  }

 private:
  [[nodiscard]] Status check_type(Piece piece, Piece model) const;

  std::vector<Part> parts_;
  std::vector<bool> has_part_;
  std::vector<std::vector<Piece>> keys_;
  std::unordered_map<std::string_view, size_t> positions_;  ///< The keys point into `parts_`.
};

/// Reads every rank's index of a save, several at a time, and gives each to `take` in order of
/// rank.
Status read_indexes(FileSystem& files, const Path& folder, const SaveInfo& save, IndexDetail detail,
                    const std::function<Status(Part)>& take);

/// Counts a part in the manifest of its save. Parts must come in order of rank.
void add_to_manifest(const Part& part, Manifest& manifest);

}  // namespace stoker::checkpoint
