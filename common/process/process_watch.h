#pragma once

#include <sys/types.h>

#include "common/fd.h"
#include "common/result.h"

namespace stoker {

/// Returns a descriptor that becomes readable when the process ends, whoever its parent is. The
/// error is `NotFound` if the process has already gone.
Result<Fd> watch_process(pid_t pid);

}  // namespace stoker
