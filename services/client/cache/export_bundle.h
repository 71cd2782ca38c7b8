#pragma once

#include <functional>
#include <span>

#include "common/files/file_system.h"
#include "services/client/cache/transfer.h"
#include "services/contracts/cache/packing.h"

/// Reads and writes bundles, the files of `stoker cache export`. docs/formats.md gives the format.
namespace stoker::cache {

/// Writes a bundle to an empty file, which must outlive it. Not thread-safe.
class BundleWriter {
 public:
  explicit BundleWriter(File& file);

  /// Copies the entry into the current chunk, and writes the chunk once it is full.
  Status add(const PutItem& entry);
  /// Writes the rest and the end mark, and syncs the file. No reader accepts a file without this.
  Status finish();

 private:
  Status write_chunk(std::string_view stored);

  File& file_;
  std::uint64_t offset_ = 0;
  Digest chain_;
  Packer records_;
};

/// Passes the entries to `visit` a chunk at a time, each after its digest has been checked. They
/// are valid only during that call. `name` is for messages. Damage is found only when it is
/// reached, so to take all or nothing, read the file once to check it and again to use it.
///
/// `Corrupt` if the file is damaged, `InvalidArgument` if it is not a bundle, and `Unsupported` if
/// it has another version.
Status read_bundle(File& file, const Path& name,
                   const std::function<Status(std::span<const PutItem>)>& visit);

}  // namespace stoker::cache
