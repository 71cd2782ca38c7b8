#pragma once

#include <thread>

#include "common/catching.h"

namespace stoker::checkpoint {

/// Calls `work` again and again for as long as it throws, as it does when the system refuses it
/// memory or a thread. It is for steps that must not be lost, such as a worker's report to the
/// event loop, without which a save would stay in its state for ever. `work` must be safe to
/// repeat. This sleeps between tries, so never call it on the loop's thread.
template <class Work>
void retry_on_exhaustion(const Work& work) {
  while (!catching(work)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

}  // namespace stoker::checkpoint
