#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "common/files/file_system.h"
#include "common/thread_pool.h"

namespace stoker::checkpoint {

/// Which queue a task joins.
struct QueueName {
  /// The directory that the tasks change, as its job names it. It is empty for a queue that does
  /// not write checkpoints.
  Path directory;
  /// The directory's identity, since one path may mean different directories in different
  /// containers. For any other queue it is a random string.
  std::string identity;

  /// Names a new queue that nothing else uses, for a task that must not wait behind others.
  static QueueName unique();
  auto operator<=>(const QueueName&) const = default;
};

/// Runs blocking work in order within each queue, on a thread that lasts while that queue has work,
/// so stalled storage holds up only those who use it. Thread-safe. The destructor finishes what is
/// queued.
class WorkQueues {
 public:
  using Task = std::function<void()>;

  ~WorkQueues();

  void submit(const QueueName& name, Task task);
  /// Calls `done`, on any thread, once what is now in the chosen queues has run.
  void after(const std::function<bool(const QueueName&)>& chosen, Task done);
  /// Whether any queue is writing checkpoints.
  [[nodiscard]] bool is_writing() const;

 private:
  struct Queue {
    std::deque<Task> tasks;
    std::jthread thread;
  };

  void work(const QueueName& name);

  mutable std::mutex mutex_;
  std::condition_variable emptied_;
  std::map<QueueName, Queue> queues_;
  /// A thread cannot join itself, so each one that ends is joined by the next.
  std::jthread last_ended_;
  /// Serves the queues for which the system refuses a thread.
  ThreadPool standby_{2};
};

}  // namespace stoker::checkpoint
