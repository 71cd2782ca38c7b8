#pragma once

#include <list>
#include <memory>
#include <unordered_map>
#include <vector>

#include "common/files/temporary_directory.h"
#include "services/contracts/compile/build_spec.h"

namespace stoker::compile {

/// A manifest's files on disk. Nothing writes to it, and it lasts for as long as anyone holds it.
struct InputTree {
  Manifest manifest;
  TemporaryDirectory directory;
  Bytes size;

  /// Whether it still has every file. One that has gone could uncover another of its name.
  bool is_complete() const;
};

/// What clients have uploaded, by digest, in a scratch directory. Beyond its capacity the least
/// recently used files go, which harms no tree. Not thread-safe.
class InputStore {
 public:
  InputStore(Path directory, Bytes capacity)
      : directory_(std::move(directory)), capacity_(capacity) {}

  Status add(std::string_view contents);

  /// Null if anything has yet to be uploaded, and then its digest is added to `missing`.
  Result<std::shared_ptr<const InputTree>> tree(const Digest& manifest,
                                                std::vector<Digest>& missing);

 private:
  struct Blob {
    Digest digest;
    Bytes size;
  };

  /// Null if it is absent.
  const Blob* use(const Digest& digest);
  void forget(Digest digest);
  Result<std::shared_ptr<const InputTree>> lay_out(Manifest manifest);
  Path path_of(const Digest& digest) const { return directory_ / digest.hex(); }

  Path directory_;
  Bytes capacity_;
  Bytes size_;
  std::list<Blob> blobs_;  ///< The most recently used first, as are the trees.
  std::unordered_map<Digest, std::list<Blob>::iterator> index_;
  std::list<std::pair<Digest, std::shared_ptr<const InputTree>>> trees_;
};

}  // namespace stoker::compile
