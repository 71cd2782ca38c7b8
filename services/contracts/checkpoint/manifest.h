#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/files/file_system.h"
#include "services/contracts/checkpoint/plan.h"
#include "services/contracts/checkpoint/quality.h"

namespace stoker::checkpoint {

/// The newest version that can be read. It is written only for split parts, and steps with any.
inline constexpr uint32_t kFormatVersion = 2;
inline constexpr uint32_t kMaxWorldSize = 1U << 20U;

/// Identifies one save of a whole job. Every rank arrives at the same fields without communicating,
/// except for `saved_at` and `quality`.
struct SaveInfo {
  std::string attempt;    ///< The id of the run of the job that made it.
  uint64_t sequence = 0;  ///< Counts an attempt's saves from 1.
  int64_t step = 0;
  uint32_t world_size = 1;
  /// When it was saved, in nanoseconds since 1970. It is raised where necessary to exceed that of
  /// every earlier save into the directory, so it orders saves even if clocks differ. A step's time
  /// is the greatest of its parts'.
  uint64_t saved_at = 0;
  /// A step's quality is that of its lowest rank that gave any metric.
  Quality quality = {};

  [[nodiscard]] bool same_save(const SaveInfo& other) const {
    return attempt == other.attempt && sequence == other.sequence;
  }
};

/// One of a part's data files.
struct DataFile {
  std::string suffix;  ///< What `part_file_name` takes to make its name.
  uint64_t size = 0;
  /// The CRC-32 of all that the part uses of it, in order: its records, and then the structure.
  uint32_t crc = 0;
};

/// Describes what one rank's data files hold. It is stored beside them, as their index.
///
/// Most parts have one data file, which is the image of a slot. A *split* part has several, so that
/// other steps can share those that hold unchanged tensors. They may have bytes that it does not
/// use.
struct Part {
  SaveInfo save;
  uint32_t rank = 0;
  std::vector<Item> items;
  Layout layout;
  std::vector<DataFile> files;
  /// A digest of all that a commit takes from the items and their records, except for where the
  /// values lie. It stays the same from save to save under one plan. Old indexes have none.
  std::string placement = {};

  [[nodiscard]] bool is_split() const { return files.size() > 1; }
};

/// Which of a step's tensors have NaNs.
struct NanSummary {
  /// The `key_hash` of each tensor that has a NaN, sorted.
  std::vector<uint32_t> keys = {};
  /// More than half of some optimizer's parameters have a NaN, so training has most likely failed.
  bool has_diverged = false;
  /// False if the step was never searched for NaNs, because release 0.1.0 wrote it or it was saved
  /// as a lone folder.
  bool is_known = true;
};

/// The summary of a whole save. A step is committed once this has been stored in its folder.
struct Manifest {
  SaveInfo save;
  uint64_t size = 0;          ///< The sum of the ranks' `Layout::size`.
  uint32_t metadata_crc = 0;  ///< The CRC-32 of `.metadata`, by which stock DCP reads the step.
  NanSummary nans = {};
  bool has_split_parts = false;
};

/// A stored record that the job went back to `step`. It counts as a new save of that step, and
/// restores then pass over the higher steps that were saved before it.
struct Rewind {
  int64_t step = 0;
  uint64_t at = 0;  ///< When it was made, comparable with `SaveInfo::saved_at`.
  std::string attempt = {};

  friend bool operator==(const Rewind&, const Rewind&) = default;
};

/// Describes the one data file of a part that is not split.
std::vector<DataFile> one_data_file(uint64_t size, uint32_t crc);

std::string encode_index(const SaveInfo& save, uint32_t rank, const std::vector<Item>& items,
                         const Layout& layout, const std::vector<DataFile>& files);
std::string encode_manifest(const Manifest& manifest);
std::string encode_rewinds(const std::vector<Rewind>& rewinds);

/// The decoders fail with `Unsupported` for a newer format, and with `Corrupt` for any damage. What
/// they accept is safe to act on: every record lies within its file's stated size.
Result<Part> decode_index(std::string_view text);
Result<Manifest> decode_manifest(std::string_view text);
Result<std::vector<Rewind>> decode_rewinds(std::string_view text);

/// These serve other documents with a checksum, a format and a version. `take` reads the fields,
/// and throws if they are not valid.
std::string encode_document(std::string_view format, nlohmann::json fields);
Status decode_document(std::string_view text, std::string_view format,
                       const std::function<void(const nlohmann::json&)>& take);

enum class IndexDetail : uint8_t {
  kAll,
  kHeader,  ///< The items and their records may be left out, which is many times faster.
};

/// The readers retry after a transient error. They fail with `NotFound` if there is no such file,
/// and otherwise as the decoders do.
Result<Manifest> read_manifest(FileSystem& files, const Path& step_directory);
Result<Part> read_index(FileSystem& files, const Path& path);
/// Reads the index of one rank of a save. Fails with `Corrupt` if the file describes another.
Result<Part> read_index(FileSystem& files, const Path& step_directory, const SaveInfo& save,
                        uint32_t rank, IndexDetail detail = IndexDetail::kAll);

}  // namespace stoker::checkpoint
