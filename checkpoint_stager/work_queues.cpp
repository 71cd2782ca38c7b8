#include "checkpoint_stager/work_queues.h"

#include <algorithm>
#include <memory>

#include "common/catching.h"
#include "common/random.h"

namespace stoker::checkpoint {

QueueName QueueName::unique() { return {.identity = random_hex(8)}; }

WorkQueues::~WorkQueues() {
  std::unique_lock lock(mutex_);
  emptied_.wait(lock, [&] { return queues_.empty(); });
}

void WorkQueues::submit(const QueueName& name, Task task) {
  const std::scoped_lock lock(mutex_);
  const auto [found, is_new] = queues_.try_emplace(name);
  found->second.tasks.push_back(std::move(task));
  if (!is_new) {
    return;
  }
  const auto serve = [this, name] { work(name); };
  if (!catching([&] { found->second.thread = std::jthread(serve); })) {
    standby_.submit(serve);
  }
}

void WorkQueues::after(const std::function<bool(const QueueName&)>& chosen, Task done) {
  const std::shared_ptr<void> when_all_done(nullptr, [done = std::move(done)](void*) { done(); });
  const std::scoped_lock lock(mutex_);
  for (auto& [name, queue] : queues_) {
    if (chosen(name)) {
      queue.tasks.emplace_back([when_all_done] {});
    }
  }
}

bool WorkQueues::is_writing() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(queues_,
                             [](const auto& queue) { return !queue.first.directory.empty(); });
}

void WorkQueues::work(const QueueName& name) {
  std::jthread previous;
  std::unique_lock lock(mutex_);
  Queue& queue = queues_.at(name);
  while (!queue.tasks.empty()) {
    Task task = std::move(queue.tasks.front());
    queue.tasks.pop_front();
    lock.unlock();
    run_or_report(task);
    task = nullptr;
    lock.lock();
  }
  previous = std::exchange(last_ended_, std::move(queue.thread));
  queues_.erase(name);
  emptied_.notify_all();
}

}  // namespace stoker::checkpoint
