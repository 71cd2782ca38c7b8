#pragma once

#include "common/files/file_system.h"
#include "device_agent/executor/torch_runtime.h"

namespace stoker::agent {

/// The path of the plug-in that runs models. The file is missing if Stoker was built without
/// PyTorch.
Path torch_plugin();

/// Loads the libtorch in `folder` and then the plug-in, and leaves both loaded. `Unavailable` if
/// either cannot be loaded, and `Unsupported` if the plug-in was built for another version of
/// PyTorch. Calls after the first are quick. Thread-safe.
Result<const libtorch::Runtime*> load_torch(const Path& folder, bool with_cuda);

}  // namespace stoker::agent
