#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "common/clock.h"
#include "common/fd.h"
#include "common/result.h"

namespace stoker {

/// Runs callbacks for descriptors, timers and other threads, one at a time on the thread that
/// calls `run`. Only `post` and `stop` are thread-safe. A callback must not block.
class EventLoop {
 public:
  using Task = std::function<void()>;
  /// Names a timer, so that it can be cancelled.
  using Timer = std::pair<Deadline, std::uint64_t>;

  static Result<std::unique_ptr<EventLoop>> create();

  /// Calls `task` for as long as the descriptor is readable or hung up. `unwatch` it before
  /// closing it; the task itself may do so.
  Status watch(int descriptor, Task task);
  void unwatch(int descriptor);

  /// Calls `task` once, when `wait` has passed.
  Timer after(Duration wait, Task task);
  /// Does nothing if the timer has fired.
  void cancel(const Timer& timer) { timers_.erase(timer); }
  /// Calls `task` once per period for the life of the loop.
  void every(Duration period, Task task);

  /// Has the loop's thread run `task`. Tasks run in the order posted.
  void post(Task task);

  /// Runs callbacks until `stop`. One that throws for want of memory or threads is logged, and the
  /// loop goes on.
  void run();
  /// Makes `run` return, once the tasks posted so far have run.
  void stop();

 private:
  EventLoop() = default;
  void run_posted();
  void run_timers();

  Fd epoll_;
  Fd wake_;
  /// Events carry a serial number, so a stale one never reaches a descriptor's next watcher.
  std::unordered_map<int, std::uint64_t> serials_;
  std::unordered_map<std::uint64_t, std::shared_ptr<Task>> watchers_;
  std::map<Timer, Task> timers_;
  std::uint64_t next_serial_ = 0;
  bool stopped_ = false;

  std::mutex mutex_;
  std::vector<Task> posted_;
};

}  // namespace stoker
