#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>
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

/// The rank for which a task writes or commits.
struct TaskOwner {
  std::string attempt;
  uint32_t rank = 0;
};

/// Runs blocking work in order within each queue, on threads that last while that queue has work,
/// so stalled storage holds up only those who use it. Thread-safe. The destructor finishes what is
/// queued.
///
/// The one exception to the order is that tasks of different ranks of one attempt run side by side,
/// as they would on separate nodes.
class WorkQueues {
 public:
  using Task = std::function<void()>;

  /// How many tasks of one queue may run at once.
  static constexpr int kMostAtOnce = 8;

  ~WorkQueues();

  /// A task with no owner runs alone, after all that were submitted before it.
  void submit(const QueueName& name, Task task, std::optional<TaskOwner> owner = {});
  /// Calls `done`, on any thread, once what is now in the chosen queues has run.
  void after(const std::function<bool(const QueueName&)>& chosen, Task done);
  /// Whether any queue is writing checkpoints.
  [[nodiscard]] bool is_writing() const;

 private:
  struct Entry {
    Task task;
    std::optional<TaskOwner> owner = {};
    bool is_running = false;
    std::jthread thread = {};  ///< The thread that was started for it, until that takes this over.
  };
  /// A task stays in its queue until it has ended.
  using Queue = std::list<Entry>;
  using Queues = std::map<QueueName, Queue>;

  /// Returns the first task that may start now, or the queue's end.
  static Queue::iterator next_ready(Queue& queue);
  /// Starts a thread for each task that may start now. The caller must hold the lock.
  void start_ready(Queues::iterator queue);
  /// Runs that task, and then others of its queue for as long as one is ready.
  void work(Queues::iterator queue, Queue::iterator entry);

  mutable std::mutex mutex_;
  std::condition_variable emptied_;
  Queues queues_;
  /// A thread cannot join itself, so each one that ends is joined by the next.
  std::jthread last_ended_;
  /// Serves the queues for which the system refuses a thread.
  ThreadPool standby_{2};
};

}  // namespace stoker::checkpoint
