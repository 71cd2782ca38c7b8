#pragma once

#include <map>
#include <string>

#include "common/files/temporary_directory.h"

namespace stoker::agent {

/// What the supervisor keeps of a client's model, for each new executor to load it from. The code
/// is in files, since libtorch's runner finds one by the name of another. Not thread-safe.
class HeldModel {
 public:
  static constexpr std::size_t kMaxFiles = 16384;
  static constexpr std::size_t kMaxWeights = 100'000;
  /// Of all of one client's models.
  static constexpr Bytes kMaxSize = gibibytes(4);

  explicit HeldModel(TemporaryDirectory folder) : folder_(std::move(folder)) {}

  Status append(std::string_view file, ByteView bytes);
  Bytes size() const { return size_; }

  /// The handles of the client's buffers, by the weights' names.
  std::map<std::string, uint64_t, std::less<>> weights;

 private:
  TemporaryDirectory folder_;
  std::size_t files_ = 0;
  Bytes size_;
  /// A file's parts come in a row.
  std::string open_name_;
  std::unique_ptr<File> open_file_;
};

}  // namespace stoker::agent
