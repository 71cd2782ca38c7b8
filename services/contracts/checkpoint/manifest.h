#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/files/file_system.h"
#include "services/contracts/checkpoint/plan.h"

namespace stoker::checkpoint {

inline constexpr uint32_t kFormatVersion = 1;
inline constexpr uint32_t kMaxWorldSize = 1U << 20U;

/// One save of a whole job. Ranks agree on all of it but `saved_at` without talking.
struct SaveInfo {
  std::string attempt;
  uint64_t sequence = 0;  ///< Counts an attempt's saves from 1.
  int64_t step = 0;
  uint32_t world_size = 1;
  /// Nanoseconds since 1970, raised where need be to exceed that of every earlier save into the
  /// directory. A step's is the greatest of its parts'.
  uint64_t saved_at = 0;

  [[nodiscard]] bool same_save(const SaveInfo& other) const {
    return attempt == other.attempt && sequence == other.sequence;
  }
};

/// What one rank's file holds. Stored beside it as its index.
struct Part {
  SaveInfo save;
  uint32_t rank = 0;
  std::vector<Item> items;
  Layout layout;
  uint32_t file_crc = 0;
};

/// Where a step has NaNs.
struct NanSummary {
  /// The sorted `key_hash` of each tensor that has one.
  std::vector<uint32_t> keys = {};
  /// More than half of some optimizer's parameters have one.
  bool has_diverged = false;
  /// False if nobody looked: the step is of release 0.1.0, or was saved as a lone folder.
  bool is_known = true;
};

/// A step is committed when this is in its directory.
struct Manifest {
  SaveInfo save;
  uint64_t size = 0;  ///< Of all the ranks' files.
  uint32_t metadata_crc = 0;
  NanSummary nans = {};
};

/// A lasting rewind. It counts as a new save of `step`, and abandons the higher steps before it.
struct Rewind {
  int64_t step = 0;
  uint64_t at = 0;  ///< On the scale of `SaveInfo::saved_at`.
  std::string attempt = {};

  friend bool operator==(const Rewind&, const Rewind&) = default;
};

std::string encode_index(const SaveInfo& save, uint32_t rank, const std::vector<Item>& items,
                         const Layout& layout, uint32_t file_crc);
std::string encode_manifest(const Manifest& manifest);
std::string encode_rewinds(const std::vector<Rewind>& rewinds);

/// These give `Unsupported` for a newer format, and `Corrupt` for anything else that is wrong.
/// What they accept is safe to act on: every record lies within the file's stated size.
Result<Part> decode_index(std::string_view text);
Result<Manifest> decode_manifest(std::string_view text);
Result<std::vector<Rewind>> decode_rewinds(std::string_view text);

/// These try again after an error that may pass. `NotFound` if there is no such file.
Result<Manifest> read_manifest(FileSystem& files, const Path& step_directory);
Result<Part> read_index(FileSystem& files, const Path& path);
/// `Corrupt` if the file is not of that save and rank.
Result<Part> read_index(FileSystem& files, const Path& step_directory, const SaveInfo& save,
                        uint32_t rank);

}  // namespace stoker::checkpoint
