#pragma once

#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "services/contracts/checkpoint/manifest.h"

namespace stoker::checkpoint {

/// Sums up a tensor's type, shape and checksum. Equal tensors have equal fingerprints. The reverse
/// is only likely, so a fingerprint says which bytes are worth comparing, and no more.
uint64_t fingerprint(const Item& item, uint32_t crc);

/// What a later save needs to know of a part in storage, in order to share its files.
struct StoredPart {
  struct Tensor {
    uint64_t fingerprint = 0;
    Record record;
  };

  StoredPart(Path folder, const SaveInfo& save, uint32_t rank, std::span<const Item> items,
             const Layout& layout, std::vector<DataFile> files);

  /// Returns the tensors with that fingerprint, in the order in which they were saved.
  [[nodiscard]] std::span<const Tensor> find(uint64_t fingerprint) const;
  [[nodiscard]] Path path_of(std::string_view suffix) const;

  Path folder;
  SaveInfo save;
  uint32_t rank;
  std::vector<DataFile> files;
  std::vector<Tensor> tensors;  ///< Sorted by fingerprint.
};

/// Reads a rank's part of one of the directory's highest steps. Returns nothing if none can be
/// read.
std::optional<StoredPart> find_stored_part(FileSystem& files, const Path& directory, uint32_t rank);

/// What one rank's writes to a directory pass on to the next. It only saves work: whatever it says
/// is checked against storage before it is relied on.
struct PartHistory {
  std::mutex mutex;  ///< It guards the rest, and is held for the whole of a write.
  /// The part that was written last, or before the first write, one from the directory.
  std::optional<StoredPart> last;
  bool has_searched_directory = false;
  /// False if the last part had too little in common with the one before it to share anything.
  bool expects_unchanged = true;
  bool has_logged_refusal = false;
};

}  // namespace stoker::checkpoint
