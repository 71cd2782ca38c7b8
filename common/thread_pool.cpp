#include "common/thread_pool.h"

#include "common/catching.h"

namespace stoker {

ThreadPool::ThreadPool(std::size_t threads) {
  threads_.reserve(threads);
  const auto add_thread = [this] { threads_.emplace_back([this] { work(); }); };
  add_thread();
  // If the system refuses a thread, the pool makes do with those that it has.
  while (threads_.size() < threads && catching(add_thread)) {
  }
}

ThreadPool::~ThreadPool() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
}

void ThreadPool::submit(std::function<void()> task) {
  {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(task));
  }
  changed_.notify_one();
}

void ThreadPool::work() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) {
      return;
    }
    const std::function<void()> task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    run_or_report(task);
  }
}

}  // namespace stoker
