#pragma once

#include "common/process/subprocess.h"

namespace stoker {

/// Takes charge of a child of this process that leads a process group, and that no `Launcher`
/// started. On failure it has been killed.
Result<std::unique_ptr<Process>> adopt_group_leader(pid_t pid);

}  // namespace stoker
