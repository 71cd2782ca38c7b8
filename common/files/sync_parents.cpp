#include "common/files/sync_parents.h"

namespace stoker {

Status sync_parents(FileSystem& files, const Path& path) {
  for (Path name = path; name.has_relative_path(); name = name.parent_path()) {
    Status synced = files.sync_directory(name.parent_path());
    if (!synced && synced.error().code != Code::kPermissionDenied &&
        synced.error().code != Code::kUnsupported) {
      return synced;
    }
  }
  return {};
}

}  // namespace stoker
