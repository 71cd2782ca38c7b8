#pragma once

#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "services/contracts/checkpoint/manifest.h"

namespace stoker::checkpoint {

/// Every rank's part of one save, joined by key. Immutable.
class Contents {
 public:
  /// One item of one rank.
  struct Piece {
    uint32_t rank = 0;
    uint32_t index = 0;
    uint32_t holder = 0;  ///< Whose value it is a piece of; 0 if the key is shared.
  };

  /// `parts` are in order of rank. `InvalidArgument`, naming the key, unless the ranks agree on
  /// what each key is and the pieces of each value cover it exactly once.
  static Result<Contents> join(std::vector<Part> parts);
  /// Reads every rank's index of a save in that folder, and joins them.
  static Result<Contents> read(FileSystem& files, const Path& folder, const SaveInfo& save);

  Contents(Contents&&) = default;
  Contents& operator=(Contents&&) = default;
  ~Contents() = default;

  /// All of the save's manifest but the checksum of DCP's metadata.
  [[nodiscard]] Manifest manifest() const;
  [[nodiscard]] const std::vector<Part>& parts() const { return parts_; }
  /// The pieces of each key in order of holder; the keys are in order of first appearance.
  [[nodiscard]] const std::vector<std::vector<Piece>>& keys() const { return keys_; }
  /// The pieces that make up `key` for `rank`; none if it has no such key.
  [[nodiscard]] std::span<const Piece> find(std::string_view key, uint32_t rank) const;

  [[nodiscard]] const Item& item(Piece piece) const {
    return parts_[piece.rank].items[piece.index];
  }
  [[nodiscard]] const Record& record(Piece piece) const {
    return parts_[piece.rank].layout.records[piece.index];
  }

 private:
  Contents() = default;
  [[nodiscard]] Status check(std::span<const Piece> pieces, Piece first_of_key) const;

  std::vector<Part> parts_;
  std::vector<std::vector<Piece>> keys_;
  std::unordered_map<std::string_view, size_t> positions_;  ///< The keys point into `parts_`.
};

}  // namespace stoker::checkpoint
