#pragma once

#include <deque>
#include <vector>

#include "device_agent/backends/cuda/event_clock.h"
#include "device_agent/backends/cuda/graph_cache.h"

namespace stoker::cuda {

/// A CUDA stream that knows how far it has got: an event follows each launch, so that a timeout is
/// laid on the right kernel. For one thread, whose context is current. Never destroyed.
class Stream {
 public:
  Stream(StreamHandle handle, GraphCache& graphs, EventClock& clock)
      : handle_(handle), graphs_(graphs), clock_(clock) {}

  Status launch(const Kernel& kernel, const StokerLaunch& launch);
  Status launch(const StokerGraph& graph);
  /// `poll` stores the time at which the stream got here.
  Status mark_time(int64_t* nanoseconds);
  /// The launches and marks that have not ended.
  Result<uint32_t> poll();

 private:
  struct Milestone {
    EventHandle event;
    /// How many launches end here.
    uint32_t count;
    /// Null unless it is a mark, whose event is timed.
    int64_t* nanoseconds;
  };

  Status add_milestone(uint32_t count, int64_t* nanoseconds);
  std::vector<EventHandle>& spare_events(bool timed) { return timed ? timed_ : untimed_; }

  StreamHandle handle_;
  GraphCache& graphs_;
  EventClock& clock_;
  std::deque<Milestone> ahead_;
  uint32_t unfinished_ = 0;
  std::vector<EventHandle> timed_;
  std::vector<EventHandle> untimed_;
};

}  // namespace stoker::cuda
