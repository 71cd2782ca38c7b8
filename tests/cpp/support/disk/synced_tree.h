#pragma once

#include <sys/types.h>

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "common/files/file_system.h"

namespace stoker::testing {

/// Files by relative path, and directories with null. Their tree owns the contents.
using DiskImage = std::map<std::string, const std::string*>;

void write_image(const DiskImage& image, const Path& root);

/// Which data and names under a real directory have been synced. A file's sync covers its data and
/// not its name; a directory's covers the names in it and nothing else. Nothing may change the
/// directory during a call. Not thread-safe.
class SyncedTree {
 public:
  explicit SyncedTree(Path root);

  void sync(const Path& path);

  /// What a crash now could leave, each with its description. Of the unsynced data, none, half or
  /// all survives, with none or all of the unsynced names. Since directories are not written back
  /// in order, each unsynced name also survives alone, and is lost alone.
  std::vector<std::pair<std::string, DiskImage>> after_crash();

 private:
  struct Inode;
  using Names = std::map<std::string, std::shared_ptr<Inode>>;
  struct Survival;

  std::shared_ptr<Inode> look_at(const Path& path);
  const std::string* intern(std::string contents);
  void collect(const Inode& directory, const std::string& prefix, Survival& survival);

  Path path_;
  std::set<std::string> contents_;
  std::map<ino_t, std::weak_ptr<Inode>> inodes_;
  std::shared_ptr<Inode> root_;
};

}  // namespace stoker::testing
