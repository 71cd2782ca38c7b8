#include "device_agent/executor_pool.h"

#include "services/host/log.h"

namespace stoker::agent {

ExecutorPool::~ExecutorPool() {
  if (refill_) {
    loop_.cancel(*refill_);
  }
}

Result<std::unique_ptr<ExecutorProcess>> ExecutorPool::take() {
  if (!refill_) {
    // A moment later, so as not to compete with the client that is waiting for this one.
    refill_ = loop_.after(2ms, [this] { start_spare(); });
  }
  if (spare_) {
    return std::move(spare_);
  }
  return ExecutorProcess::start(loop_, launcher_, command_());
}

void ExecutorPool::retire(std::unique_ptr<ExecutorProcess> executor) {
  if (executor) {
    executor->kill();
    const auto place = dying_.insert(dying_.end(), std::move(executor));
    (*place)->on_end([this, place](const ExecutorProcess::Ending&) { dying_.erase(place); });
  }
}

void ExecutorPool::drop_spare() { retire(std::move(spare_)); }

void ExecutorPool::start_spare() {
  refill_.reset();
  auto started = ExecutorProcess::start(loop_, launcher_, command_());
  if (!started) {
    log::warning("cannot start a spare executor: {}", started.error().message);
    return;
  }
  spare_ = *std::move(started);
  spare_->on_end([this](const ExecutorProcess::Ending& ending) {
    log::warning("a spare executor ended with {}", ending.status.describe());
    spare_.reset();
  });
}

}  // namespace stoker::agent
