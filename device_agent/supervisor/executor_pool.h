#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "device_agent/supervisor/executor_process.h"
#include "device_agent/supervisor/fork_server.h"

namespace stoker::agent {

/// Starts one device's executors. Once one has been taken it keeps a spare, which has already
/// opened the device. An executor never serves two clients. For the loop's thread only.
class ExecutorPool {
 public:
  ExecutorPool(EventLoop& loop, Launcher& launcher, std::function<Command()> command)
      : loop_(loop), launcher_(launcher), command_(std::move(command)) {}
  ~ExecutorPool();

  Result<std::unique_ptr<ExecutorProcess>> take();
  /// One that has libtorch loaded already, if there is a template.
  Result<std::unique_ptr<ExecutorProcess>> take_for_models();
  /// Calls `then` once there is a template, or the try has failed. A driver survives no fork.
  void make_template(std::function<void()> then);
  bool has_template() const { return template_ && template_->ready(); }
  /// Kills it, and reaps it when it has gone.
  void retire(std::unique_ptr<ExecutorProcess> executor);
  /// For when the settings of the spare and the template, or a hold on the device, are out of date.
  void drop_spare();

 private:
  void start_spare();
  void settle_template(bool usable);

  EventLoop& loop_;
  Launcher& launcher_;
  const std::function<Command()> command_;
  std::unique_ptr<ExecutorProcess> spare_;
  std::optional<EventLoop::Timer> refill_;
  std::unique_ptr<ExecutorTemplate> template_;
  std::vector<std::function<void()>> awaiting_template_;
  std::list<std::unique_ptr<ExecutorProcess>> dying_;
};

}  // namespace stoker::agent
