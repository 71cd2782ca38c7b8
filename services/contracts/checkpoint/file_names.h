#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "services/contracts/checkpoint/manifest.h"

/// The names in a checkpoint directory, as docs/formats.md lists them.
namespace stoker::checkpoint {

inline constexpr std::string_view kManifestName = "stoker.json";
inline constexpr std::string_view kMetadataName = ".metadata";
inline constexpr std::string_view kControlName = ".stoker";
inline constexpr std::string_view kDataSuffix = ".distcp";
inline constexpr std::string_view kIndexSuffix = ".json";

std::string new_attempt();
bool is_attempt(std::string_view text);

std::string step_directory_name(int64_t step);
/// Where a step that was a symbolic link waits while it is being saved again.
std::string replaced_link_name(int64_t step);
/// Where a save is kept once its step has been saved again with NaNs that it did not have.
std::string before_nans_name(const SaveInfo& save);

/// A folder's name that gives a step's number.
struct NumberedName {
  enum class Style : uint8_t {
    kOwn,        ///< One of the three above.
    kPlain,      ///< Such as "checkpoint_12", "iter12" or "12".
    kDecorated,  ///< Such as "gpt2-step-12".
  };
  int64_t step = 0;
  Style style = Style::kOwn;
};
std::optional<NumberedName> parse_numbered_name(std::string_view name);

/// "<attempt>-<sequence>-<rank><suffix>". Every file that one rank makes for one save has such a
/// name, so parts of two saves never mix and leftovers can be told from a user's files.
std::string part_file_name(const SaveInfo& save, uint32_t rank, std::string_view suffix);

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

/// Whether it is a data file as stock DCP names them.
bool is_stock_data_name(std::string_view name);
/// Whether it is DCP's metadata: of a whole job, or of one rank that saved without collectives.
bool is_stock_metadata_name(std::string_view name);

/// Absolute, with links resolved and no trailing slash. It need not exist, and may be a URL.
Result<Path> canonical_path(const Path& path);

}  // namespace stoker::checkpoint
