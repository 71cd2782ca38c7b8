#pragma once

#include <map>
#include <string>

#include "common/files/temporary_directory.h"

namespace stoker::agent {

/// The supervisor's copy of a client's model, from which each new executor loads it. The code is
/// kept as files in a folder, because libtorch finds a model's other files by the path of its
/// library. The folder is deleted with this object. Not thread-safe.
class StoredModel {
 public:
  static constexpr std::size_t kMaxFiles = 16384;
  static constexpr std::size_t kMaxWeights = 100'000;
  /// The limit on the files of all of one client's models together.
  static constexpr Bytes kMaxSize = gibibytes(4);

  explicit StoredModel(TemporaryDirectory folder) : folder_(std::move(folder)) {}

  /// Appends to a file in the folder, and creates it on first use. All of a file's parts must come
  /// one after another. `InvalidArgument` unless `file` is a plain name.
  Status append(std::string_view file, ByteView bytes);
  Bytes size() const { return size_; }

  /// The handles of the client's buffers that hold this model's weights, by the weights' names.
  std::map<std::string, uint64_t, std::less<>> weights;

 private:
  TemporaryDirectory folder_;
  std::size_t files_ = 0;
  Bytes size_;
  /// The file that was appended to last.
  std::string open_name_;
  std::unique_ptr<File> open_file_;
};

}  // namespace stoker::agent
