#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/file_system.h"
#include "services/client/checkpoint/plan.h"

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

/// A step is committed when this is in its directory.
struct Manifest {
  SaveInfo save;
  uint64_t size = 0;  ///< Of all the ranks' files.
  uint32_t metadata_crc = 0;
};

std::string encode_index(const SaveInfo& save, uint32_t rank, const std::vector<Item>& items,
                         const Layout& layout, uint32_t file_crc);
std::string encode_manifest(const Manifest& manifest);

/// These give `Unsupported` for a newer format, and `Corrupt` for anything else that is wrong.
/// What they accept is safe to act on: every record lies within the file's stated size.
Result<Part> decode_index(std::string_view text);
Result<Manifest> decode_manifest(std::string_view text);

/// `NotFound` if the step is not committed.
Result<Manifest> read_manifest(FileSystem& files, const Path& step_directory);
Result<Part> read_index(FileSystem& files, const Path& step_directory, const SaveInfo& save,
                        uint32_t rank);

}  // namespace stoker::checkpoint
