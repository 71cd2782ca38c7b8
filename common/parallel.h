#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "common/result.h"

namespace stoker {

/// Runs `task(index, thread)` for each index below `count`, on this thread and up to `threads - 1`
/// new ones. Tasks start in the order of their indices. None starts after one has failed, and the
/// failure with the lowest index is returned.
///
/// No thread outlives the call, so a process may fork between calls. If this thread is interrupted,
/// `check_interrupt` also fails in the tasks on the other threads.
Status run_parallel(size_t count, unsigned threads,
                    const std::function<Status(size_t index, unsigned thread)>& task);

/// How many threads are worth starting to move `bytes` through memory.
unsigned threads_for(uint64_t bytes);

}  // namespace stoker
