#pragma once

#include <optional>
#include <string>

#include "common/files/file_system.h"

namespace stoker {

/// The file that a daemon was started from, as it was then. A daemon writes this into its lock
/// file, so that a client can see without a request whether the daemon may be outdated.
class InstalledProgram {
 public:
  /// This process's executable, as it is now.
  static InstalledProgram own();
  /// Reads what `to_text` wrote. Returns nothing for any other text.
  static std::optional<InstalledProgram> parse(std::string_view text);
  std::string to_text() const;

  const Path& path() const { return path_; }
  /// Whether the file has since been deleted, moved or replaced.
  bool has_changed() const;

  bool operator==(const InstalledProgram&) const = default;

 private:
  Path path_;
  /// The file's inode, size and time of change. It is empty if there was no such file.
  std::string stamp_;
};

}  // namespace stoker
