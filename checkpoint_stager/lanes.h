#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "common/file_system.h"

namespace stoker::checkpoint {

/// Runs blocking work in order within each directory, on a thread that lasts while that directory
/// has work, so stalled storage holds up only those who use it. Thread-safe. The destructor
/// finishes what is queued.
class Lanes {
 public:
  using Task = std::function<void()>;

  ~Lanes();

  void submit(const Path& lane, Task task);
  /// Calls `done`, on any thread, once what is queued now in the chosen lanes has run.
  void after(const std::function<bool(const Path& lane)>& chosen, Task done);
  [[nodiscard]] bool idle() const;

 private:
  struct Lane {
    std::deque<Task> queue;
    std::jthread thread;
  };

  void work(const Path& name);

  mutable std::mutex mutex_;
  std::condition_variable emptied_;
  std::map<Path, Lane> lanes_;
  std::jthread last_ended_;  ///< A thread cannot join itself, so the next to end does.
};

}  // namespace stoker::checkpoint
