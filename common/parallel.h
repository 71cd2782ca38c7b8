#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "common/result.h"

namespace stoker {

/// Runs `task(index, thread)` for each index below `count`, in rising order of starting, on this
/// thread and up to `threads - 1` new ones. Starts no task after one has failed, and returns the
/// failure of the lowest index. No thread outlives the call, so a process may fork between calls.
/// An interrupt of this thread reaches the tasks on the others that check for one.
Status run_parallel(size_t count, unsigned threads,
                    const std::function<Status(size_t index, unsigned thread)>& task);

/// How many threads are worth starting to move `bytes` through memory.
unsigned threads_for(uint64_t bytes);

}  // namespace stoker
