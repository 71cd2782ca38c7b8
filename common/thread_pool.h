#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace stoker {

/// Runs blocking work on a fixed number of threads, in the order given. Thread-safe. The
/// destructor finishes what is queued.
class ThreadPool {
 public:
  /// Starts fewer threads if the system refuses some, and throws if it refuses the first.
  explicit ThreadPool(std::size_t threads);
  ~ThreadPool();

  /// Queues a task. If it throws for want of memory or threads, that is logged and the pool goes
  /// on.
  void submit(std::function<void()> task);

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  bool closing_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace stoker
