#pragma once

#include <sys/types.h>

#include "common/fd.h"
#include "common/result.h"

namespace stoker {

/// A descriptor that becomes readable when the process ends, whoever its parent is. `NotFound` if
/// it is gone already.
Result<Fd> watch_process(pid_t pid);

}  // namespace stoker
