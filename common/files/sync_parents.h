#pragma once

#include "common/files/file_system.h"

namespace stoker {

/// Syncs every directory above an absolute path, since this process or another may just have made
/// any of them. Directories that this user cannot sync are skipped.
Status sync_parents(FileSystem& files, const Path& path);

}  // namespace stoker
