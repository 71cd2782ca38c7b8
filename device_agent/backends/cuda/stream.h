#pragma once

#include <deque>
#include <vector>

#include "device_agent/backends/cuda/event_clock.h"
#include "device_agent/backends/cuda/graph_cache.h"

namespace stoker::cuda {

/// A CUDA stream that can count its unfinished launches. It records an event after each launch, so
/// that a timeout is blamed on the kernel that was really running.
///
/// One thread uses it, with the stream's context current. It lasts as long as the process, and so
/// must the graph cache and the clock.
class Stream {
 public:
  Stream(StreamHandle handle, GraphCache& graphs, EventClock& clock)
      : handle_(handle), graphs_(graphs), clock_(clock) {}

  Status launch(const Kernel& kernel, const StokerLaunch& launch);
  Status launch(const StokerGraph& graph);
  /// Queues a timestamp. The `poll` that finds it complete stores in `*nanoseconds` the time at
  /// which the GPU reached it.
  Status mark_time(int64_t* nanoseconds);
  /// Returns how many launches and timestamps have not completed, without waiting.
  Result<uint32_t> poll();

 private:
  /// An event that was recorded after a launch, a graph or a timestamp.
  struct Marker {
    EventHandle event;
    /// How many launches have completed once the event has: one, or the nodes of a graph.
    uint32_t count;
    /// Where a timestamp's time goes. It is null after a launch, whose event is not timed.
    int64_t* nanoseconds;
  };

  Status add_marker(uint32_t count, int64_t* nanoseconds);
  std::vector<EventHandle>& spare_events(bool timed) { return timed ? timed_ : untimed_; }

  StreamHandle handle_;
  GraphCache& graphs_;
  EventClock& clock_;
  /// The markers that have not been seen to complete, oldest first.
  std::deque<Marker> pending_;
  uint32_t unfinished_ = 0;
  /// Completed events of each kind, which are kept for reuse.
  std::vector<EventHandle> timed_;
  std::vector<EventHandle> untimed_;
};

}  // namespace stoker::cuda
