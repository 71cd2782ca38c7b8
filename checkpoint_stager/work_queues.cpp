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

void WorkQueues::submit(const QueueName& name, Task task, std::optional<TaskOwner> owner) {
  // The entry is made first, so that a lack of memory cannot leave an empty queue behind.
  Queue added;
  added.push_back({std::move(task), std::move(owner)});
  const std::scoped_lock lock(mutex_);
  const auto queue = queues_.try_emplace(name).first;
  queue->second.splice(queue->second.end(), added);
  start_ready(queue);
}

WorkQueues::Queue::iterator WorkQueues::next_ready(Queue& queue) {
  const auto first = queue.begin();
  if (first == queue.end() || !first->is_running) {
    return first;
  }
  int running = 0;
  auto ready = queue.end();
  for (auto entry = first; entry != queue.end(); ++entry) {
    if (!entry->owner || entry->owner->attempt != first->owner->attempt) {
      break;
    }
    const auto is_same_rank = [&](const Entry& other) {
      return other.owner->rank == entry->owner->rank;
    };
    if (entry->is_running) {
      ++running;
    } else if (ready == queue.end() && std::none_of(first, entry, is_same_rank)) {
      ready = entry;
    }
  }
  return running < kMostAtOnce ? ready : queue.end();
}

void WorkQueues::start_ready(Queues::iterator queue) {
  Queue& entries = queue->second;
  for (auto entry = next_ready(entries); entry != entries.end(); entry = next_ready(entries)) {
    const auto serve = [this, queue, entry] { work(queue, entry); };
    if (!catching([&] { entry->thread = std::jthread(serve); })) {
      if (std::ranges::any_of(entries, &Entry::is_running)) {
        return;  // A thread that the queue has already will come to it.
      }
      standby_.submit(serve);
    }
    entry->is_running = true;
  }
}

void WorkQueues::after(const std::function<bool(const QueueName&)>& chosen, Task done) {
  const std::shared_ptr<void> when_all_done(nullptr, [done = std::move(done)](void*) { done(); });
  const std::scoped_lock lock(mutex_);
  for (auto& [name, queue] : queues_) {
    if (chosen(name)) {
      queue.push_back({[when_all_done] {}});
    }
  }
}

bool WorkQueues::is_writing() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(queues_,
                             [](const auto& queue) { return !queue.first.directory.empty(); });
}

void WorkQueues::work(Queues::iterator queue, Queue::iterator entry) {
  std::jthread previous;
  std::unique_lock lock(mutex_);
  std::jthread own = std::move(entry->thread);
  Queue& entries = queue->second;
  while (entry != entries.end()) {
    entry->is_running = true;
    start_ready(queue);
    Task task = std::move(entry->task);
    lock.unlock();
    run_or_report(task);
    task = nullptr;
    lock.lock();
    entries.erase(entry);
    entry = next_ready(entries);
  }
  previous = std::exchange(last_ended_, std::move(own));
  if (entries.empty()) {
    queues_.erase(queue);
    emptied_.notify_all();
  }
}

}  // namespace stoker::checkpoint
