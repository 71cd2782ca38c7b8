#include "checkpoint_stager/lanes.h"

#include <memory>

namespace stoker::checkpoint {

Lanes::~Lanes() {
  std::unique_lock lock(mutex_);
  emptied_.wait(lock, [&] { return lanes_.empty(); });
}

void Lanes::submit(const Path& lane, Task task) {
  const std::scoped_lock lock(mutex_);
  const auto [found, is_new] = lanes_.try_emplace(lane);
  found->second.queue.push_back(std::move(task));
  if (is_new) {
    found->second.thread = std::jthread([this, lane] { work(lane); });
  }
}

void Lanes::after(const std::function<bool(const Path&)>& chosen, Task done) {
  const std::shared_ptr<void> last_out(nullptr, [done = std::move(done)](void*) { done(); });
  const std::scoped_lock lock(mutex_);
  for (auto& [name, lane] : lanes_) {
    if (chosen(name)) {
      lane.queue.emplace_back([last_out] {});
    }
  }
}

bool Lanes::idle() const {
  const std::scoped_lock lock(mutex_);
  return lanes_.empty();
}

void Lanes::work(const Path& name) {
  std::jthread previous;
  std::unique_lock lock(mutex_);
  Lane& lane = lanes_.at(name);
  while (!lane.queue.empty()) {
    Task task = std::move(lane.queue.front());
    lane.queue.pop_front();
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
  }
  previous = std::exchange(last_ended_, std::move(lane.thread));
  lanes_.erase(name);
  emptied_.notify_all();
}

}  // namespace stoker::checkpoint
