#pragma once

#include <utility>

#include "common/files/file_system.h"
#include "common/result.h"

namespace stoker {

/// Owns a new directory, open to this user alone, and removes it with all that it holds.
class TemporaryDirectory {
 public:
  /// Makes the directory in `parent`, or in the system's temporary directory if that is empty.
  static Result<TemporaryDirectory> create(const Path& parent = {});

  TemporaryDirectory(TemporaryDirectory&& other) noexcept : path_(std::exchange(other.path_, {})) {}
  TemporaryDirectory& operator=(TemporaryDirectory&&) = delete;
  ~TemporaryDirectory();

  const Path& path() const { return path_; }
  /// Writes a file at a relative path, making its directories.
  Status write(const Path& name, std::string_view contents) const;

 private:
  explicit TemporaryDirectory(Path path) : path_(std::move(path)) {}
  Path path_;
};

}  // namespace stoker
