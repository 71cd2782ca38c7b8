#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "services/contracts/checkpoint/manifest.h"

/// The names of the files and folders in a checkpoint directory, which docs/formats.md lists.
namespace stoker::checkpoint {

inline constexpr std::string_view kManifestName = "stoker.json";
inline constexpr std::string_view kMetadataName = ".metadata";
/// What stock DCP writes in its place when it saves without collectives.
inline constexpr std::string_view kFirstRankMetadataName = "__0.metadata";
inline constexpr std::string_view kControlName = ".stoker";
inline constexpr std::string_view kDataSuffix = ".distcp";
inline constexpr std::string_view kIndexSuffix = ".json";
/// A save's `PieceMap` is named as a file of rank 0's part.
inline constexpr std::string_view kPieceMapSuffix = ".pieces";

/// Returns a random attempt id, of 16 hex digits.
std::string new_attempt();
/// Whether `text` has the form of an attempt id.
bool is_attempt(std::string_view text);

/// Returns "step-<n>".
std::string step_directory_name(int64_t step);
/// If a step's folder is a symbolic link and the step is saved again, the link is kept under this
/// name until the new save has committed.
std::string replaced_link_name(int64_t step);
/// If a step is saved again with new NaNs, the earlier save is kept in a folder of this name.
std::string before_nans_name(const SaveInfo& save);

/// The step number that a folder's name gives, and what sort of name it is.
struct NumberedName {
  enum class Style : uint8_t {
    kOwn,        ///< A name that one of the three functions above makes.
    kPlain,      ///< Such as "checkpoint_12", "iter12" or "12".
    kDecorated,  ///< Such as "gpt2-step-12".
  };
  int64_t step = 0;
  Style style = Style::kOwn;
};
/// Returns nothing if the name does not look like a step's.
std::optional<NumberedName> parse_numbered_name(std::string_view name);

/// Returns "<attempt>-<sequence>-<rank><suffix>". Every file that one rank makes for one save has
/// such a name, so parts of two saves never mix, and leftovers can be told from a user's files.
std::string part_file_name(const SaveInfo& save, uint32_t rank, std::string_view suffix);

/// The fields of a name that `part_file_name` made.
struct PartFileName {
  std::string attempt;
  uint64_t sequence = 0;
  uint32_t rank = 0;
  std::string suffix;

  [[nodiscard]] bool of(const SaveInfo& save) const {
    return attempt == save.attempt && sequence == save.sequence;
  }
};
std::optional<PartFileName> parse_part_file_name(std::string_view name);

/// The suffix of one data file of a split part, ".<token>-<number>-of-<count>.distcp".
struct SplitSuffix {
  static constexpr size_t kTokenDigits = 8;

  /// Hex digits that are random for each try at writing the part. Two tries may split it in
  /// different ways, so they must never use the same name.
  std::string token;
  uint32_t number = 0;  ///< It counts from 1.
  uint32_t count = 0;

  static std::optional<SplitSuffix> parse(std::string_view suffix);
  [[nodiscard]] std::string text() const;
};

/// Whether a folder's sorted `names` include a whole set of data files for that rank's part.
bool has_data_files(const std::vector<std::string>& names, const SaveInfo& save, uint32_t rank);

/// Whether the name is one that stock DCP (PyTorch Distributed Checkpoint) gives its data files.
bool is_stock_data_name(std::string_view name);
/// Whether the name is that of DCP's metadata, either for a whole job or for one rank that saved
/// without collectives.
bool is_stock_metadata_name(std::string_view name);

/// Returns the path made absolute, with links resolved and no trailing slash. It need not exist,
/// and may be an object store's URL.
Result<Path> canonical_path(const Path& path);

}  // namespace stoker::checkpoint
