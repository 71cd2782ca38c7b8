#include "device_agent/supervisor/executor_pool.h"

#include "services/host/log.h"

namespace stoker::agent {

ExecutorPool::~ExecutorPool() {
  if (refill_) {
    loop_.cancel(*refill_);
  }
}

Result<std::unique_ptr<ExecutorProcess>> ExecutorPool::take() {
  if (!refill_) {
    // Start the next spare a moment later, so that it does not delay the client that is waiting
    // now.
    refill_ = loop_.after(2ms, [this] { start_spare(); });
  }
  if (spare_) {
    return std::move(spare_);
  }
  return ExecutorProcess::start(loop_, launcher_, command_());
}

Result<std::unique_ptr<ExecutorProcess>> ExecutorPool::take_for_models() {
  if (has_fork_server()) {
    auto forked = ExecutorProcess::start(loop_, *fork_server_, {});
    if (forked) {
      return forked;
    }
    log::warning("{}", forked.error().message);
    fork_server_.reset();
  }
  return take();
}

void ExecutorPool::start_fork_server(std::function<void()> then) {
  awaiting_fork_server_.push_back(std::move(then));
  if (!fork_server_) {
    auto launched = ForkServer::launch(loop_, launcher_, command_(),
                                       [this](bool usable) { finish_fork_server_start(usable); });
    fork_server_ = launched ? *std::move(launched) : nullptr;
  }
  if (!fork_server_ || fork_server_->ready()) {
    finish_fork_server_start(has_fork_server());
  }
}

void ExecutorPool::finish_fork_server_start(bool usable) {
  if (!usable) {
    fork_server_.reset();
  }
  for (const auto& then : std::exchange(awaiting_fork_server_, {})) {
    then();
  }
}

void ExecutorPool::retire(std::unique_ptr<ExecutorProcess> executor) {
  if (executor) {
    executor->kill();
    const auto place = dying_.insert(dying_.end(), std::move(executor));
    (*place)->on_end([this, place](const ExecutorProcess::Ending&) { dying_.erase(place); });
  }
}

void ExecutorPool::drop_spare() {
  retire(std::move(spare_));
  finish_fork_server_start(false);
}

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
