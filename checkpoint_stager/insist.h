#pragma once

#include <thread>

#include "common/catching.h"

namespace stoker::checkpoint {

/// Calls `work` until the system refuses it nothing. It is for a worker's report to the event loop,
/// without which a save would stay in its state for ever. Never call it on the loop itself.
template <class Work>
void retry_on_exhaustion(const Work& work) {
  while (!catching(work)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

}  // namespace stoker::checkpoint
