#pragma once

#include <functional>
#include <span>

#include "common/files/file_system.h"
#include "services/client/cache/transfer.h"
#include "services/contracts/cache/packing.h"

/// The file that `stoker cache export` writes, as docs/formats.md gives it.
namespace stoker::cache {

/// Writes a bundle to an empty file, which must outlive it. Not thread-safe.
class BundleWriter {
 public:
  explicit BundleWriter(File& file);

  Status add(const PutItem& entry);
  /// Writes the end mark, without which no reader accepts the file, and syncs.
  Status finish();

 private:
  Status write_chunk(std::string_view stored);

  File& file_;
  std::uint64_t offset_ = 0;
  Digest chain_;
  Packer records_;
};

/// Shows `visit` the entries, a chunk at a time and each chunk only once it has passed its digest.
/// A fault further on is found only on reaching it, so read twice to take all or nothing.
Status read_bundle(File& file, const Path& name,
                   const std::function<Status(std::span<const PutItem>)>& visit);

}  // namespace stoker::cache
