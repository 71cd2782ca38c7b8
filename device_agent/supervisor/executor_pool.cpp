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
  if (has_template()) {
    auto forked = ExecutorProcess::start(loop_, *template_, {});
    if (forked) {
      return forked;
    }
    log::warning("{}", forked.error().message);
    template_.reset();
  }
  return take();
}

void ExecutorPool::make_template(std::function<void()> then) {
  awaiting_template_.push_back(std::move(then));
  if (!template_) {
    auto launched = ExecutorTemplate::launch(loop_, launcher_, command_(),
                                             [this](bool usable) { settle_template(usable); });
    template_ = launched ? *std::move(launched) : nullptr;
  }
  if (!template_ || template_->ready()) {
    settle_template(has_template());
  }
}

void ExecutorPool::settle_template(bool usable) {
  if (!usable) {
    template_.reset();
  }
  for (const auto& then : std::exchange(awaiting_template_, {})) {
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
  settle_template(false);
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
