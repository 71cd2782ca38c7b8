#pragma once

#include "common/clock.h"

/// The heap that models work in, which an executor keeps from call to call and gives back at rest.
namespace stoker::agent {

inline constexpr Duration kScratchKeptFor = 1s;

/// Has the heap keep what a call frees, so that the next takes no page faults.
void keep_scratch();
/// Call it on the thread that ran a model, while none is running.
void release_scratch();

}  // namespace stoker::agent
