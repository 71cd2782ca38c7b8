#pragma once

#include "common/bytes.h"
#include "common/result.h"

namespace stoker::agent {

/// Leaves this process able to compute, allocate up to `memory` more, start threads and load
/// libraries. It can no longer write files, open sockets, start programs or reach another process.
/// Where Linux has Landlock it can read only the system's libraries. Call it with one thread.
Status confine(Bytes memory);

}  // namespace stoker::agent
