#pragma once

#include <string>

#include "services/client/checkpoint/file_names.h"

namespace stoker::checkpoint {

/// Where one save goes.
struct Destination {
  Path target;                    ///< The step's directory, or the archive.
  std::string directory_id = {};  ///< Of the directory of steps; empty if `target` stands alone.

  [[nodiscard]] bool stands_alone() const { return directory_id.empty(); }
  [[nodiscard]] Path parent() const { return target.parent_path(); }
  /// Where ranks leave word for each other.
  [[nodiscard]] Path notice_directory() const {
    return stands_alone() ? target : parent() / kControlName;
  }
};

/// Why a save will never commit.
struct Refusal {
  Error error;
  bool skipped = false;  ///< It was left out by policy, which is no failure.
};

}  // namespace stoker::checkpoint
