#pragma once

#include "common/process/subprocess.h"

namespace stoker {

/// Takes ownership of a child of this process that no `Launcher` started. The child must lead its
/// process group, to which signals then go. If this fails, the child is killed.
Result<std::unique_ptr<Process>> adopt_group_leader(pid_t pid);

}  // namespace stoker
