#include "device_agent/backends/cuda/stream.h"

#include <algorithm>
#include <atomic>

namespace stoker::cuda {

Status Stream::launch(const Kernel& kernel, const StokerLaunch& launch) {
  Kernel::Pointers pointers;
  const KernelNode node = kernel.bind(launch, pointers);
  STOKER_TRY(driver().cuLaunchKernel(node.function, node.grid[0], node.grid[1], node.grid[2],
                                     node.block[0], node.block[1], node.block[2], node.shared_bytes,
                                     handle_, node.parameters, nullptr));
  return add_marker(1, nullptr);
}

Status Stream::launch(const StokerGraph& graph) {
  STOKER_TRY(graphs_.launch(graph, handle_));
  return add_marker(graph.count, nullptr);
}

Status Stream::mark_time(int64_t* nanoseconds) { return add_marker(1, nanoseconds); }

Result<uint32_t> Stream::poll() {
  // Events complete in order, so a binary search finds the first pending one in a few queries.
  Outcome failure = Outcome::kSuccess;
  const auto pending = std::ranges::partition_point(pending_, [&](const Marker& marker) {
    const Outcome outcome = driver().cuEventQuery.unchecked(marker.event);
    if (outcome != Outcome::kSuccess && outcome != Outcome::kNotReady) {
      failure = outcome;
    }
    return outcome == Outcome::kSuccess;
  });
  STOKER_TRY(check(failure, driver().cuEventQuery.name));
  if (!pending_.empty() && pending == pending_.end()) {
    // All the work is done, so this returns at once. It is called because the driver flushes the
    // output of a kernel's printf only when it synchronizes, or at a later launch.
    STOKER_TRY(driver().cuStreamSynchronize(handle_));
  }
  for (auto passed = pending - pending_.begin(); passed > 0; --passed, pending_.pop_front()) {
    auto& [event, count, nanoseconds] = pending_.front();
    if (nanoseconds != nullptr) {
      STOKER_ASSIGN(const int64_t time, clock_.read(event));
      // The time lies in the launch queue, where other threads read and reuse it.
      std::atomic_ref(*nanoseconds).store(time);
    }
    if (event != nullptr) {
      spare_events(nanoseconds != nullptr).push_back(event);
    }
    unfinished_ -= count;
  }
  return unfinished_;
}

Status Stream::add_marker(uint32_t count, int64_t* nanoseconds) {
  const bool timed = nanoseconds != nullptr;
  std::vector<EventHandle>& spare = spare_events(timed);
  if (spare.empty()) {
    STOKER_TRY(driver().cuEventCreate(&spare.emplace_back(), timed ? kEventTimed : kEventUntimed));
  }
  STOKER_TRY(driver().cuEventRecord(spare.back(), handle_));
  pending_.push_back({spare.back(), count, nanoseconds});
  spare.pop_back();
  unfinished_ += count;
  return {};
}

}  // namespace stoker::cuda
