#pragma once

#include <vector>

#include "common/event_loop.h"

namespace stoker::checkpoint {

/// Wakes those who wait for one thing to change. For the loop's thread only.
class ChangeSignal {
 public:
  explicit ChangeSignal(EventLoop& loop) : loop_(loop) {}

  /// Calls `task` once, after the next `notify`.
  void await(EventLoop::Task task) { waiting_.push_back(std::move(task)); }

  /// The tasks run later on the loop, so the caller may be in the middle of its change.
  void notify() {
    for (EventLoop::Task& task : std::exchange(waiting_, {})) {
      loop_.post(std::move(task));
    }
  }

 private:
  EventLoop& loop_;
  std::vector<EventLoop::Task> waiting_;
};

}  // namespace stoker::checkpoint
