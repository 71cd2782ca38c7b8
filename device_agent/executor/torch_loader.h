#pragma once

#include "common/files/file_system.h"
#include "device_agent/executor/torch_runtime.h"

namespace stoker::agent {

/// Where the plug-in that runs models is installed, if it was built.
Path torch_plugin();

/// Loads the libtorch in `folder` and then the plug-in, for the life of the process. `Unsupported`
/// if they are of different versions. Quick after the first time, and thread-safe.
Result<const libtorch::Runtime*> load_torch(const Path& folder, bool with_cuda);

}  // namespace stoker::agent
