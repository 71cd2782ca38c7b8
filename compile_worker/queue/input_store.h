#pragma once

#include <list>
#include <memory>
#include <unordered_map>
#include <vector>

#include "common/files/temporary_directory.h"
#include "services/contracts/compile/build_spec.h"

namespace stoker::compile {

/// The files of a manifest, laid out in a directory for compilers to read. It never changes, and
/// the directory is removed when the last holder lets go of it.
struct InputTree {
  InputManifest manifest;
  TemporaryDirectory directory;
  /// The total size of the files, counting each as at least one block.
  Bytes size;

  /// Whether every file is still there; a cleaner of temporary files may have removed some. A build
  /// must not be trusted then, since it may have found another header of the same name instead.
  bool is_complete() const;
};

/// The input files that clients have uploaded, kept by digest in a scratch directory so that each
/// is uploaded only once. Beyond its capacity it removes the least recently used. Trees hold hard
/// links, so that never harms one. Nothing is synced, or kept across restarts. Not thread-safe.
class InputStore {
 public:
  InputStore(Path directory, Bytes capacity)
      : directory_(std::move(directory)), capacity_(capacity) {}

  /// Stores a file or a packed manifest under the digest of its contents.
  Status add(std::string_view contents);

  /// Returns the tree of the manifest with this digest. If the manifest or any of its files has yet
  /// to be uploaded, it returns null and adds their digests to `missing`.
  Result<std::shared_ptr<const InputTree>> tree(const Digest& manifest,
                                                std::vector<Digest>& missing);

 private:
  struct Blob {
    Digest digest;
    Bytes size;
  };

  /// Marks the file as just used, and returns it. Returns null if it is not here.
  const Blob* use(const Digest& digest);
  void forget(Digest digest);
  Result<std::shared_ptr<const InputTree>> lay_out(InputManifest manifest);
  Path path_of(const Digest& digest) const { return directory_ / digest.hex(); }

  Path directory_;
  Bytes capacity_;
  Bytes size_;
  /// The files, most recently used first.
  std::list<Blob> blobs_;
  std::unordered_map<Digest, std::list<Blob>::iterator> index_;
  /// The latest few trees with their manifests' digests, most recently used first.
  std::list<std::pair<Digest, std::shared_ptr<const InputTree>>> trees_;
};

}  // namespace stoker::compile
