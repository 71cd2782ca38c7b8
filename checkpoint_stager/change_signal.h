#pragma once

#include <vector>

#include "common/event_loop.h"

namespace stoker::checkpoint {

/// The event loop's counterpart of a condition variable. A task waits for one notification, and
/// must wait again if what it needs is still missing. Use it only on the loop's thread.
class ChangeSignal {
 public:
  explicit ChangeSignal(EventLoop& loop) : loop_(loop) {}

  /// Calls `task` once, after the next `notify`.
  void await(EventLoop::Task task) { waiting_.push_back(std::move(task)); }

  /// Posts every waiting task to the loop. None runs during the call, so the caller may be in the
  /// middle of its change.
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
