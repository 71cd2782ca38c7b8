#pragma once

#include "common/files/file_system.h"

namespace stoker {

/// Makes durable every name that leads to an absolute path, since any of them may have just been
/// made, here or by another process. Passes over the directories that this user cannot sync.
Status sync_parents(FileSystem& files, const Path& path);

}  // namespace stoker
