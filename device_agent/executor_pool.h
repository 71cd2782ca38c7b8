#pragma once

#include <functional>
#include <list>
#include <memory>

#include "device_agent/executor_process.h"

namespace stoker::agent {

/// Starts one device's executors. Once one has been taken it keeps a spare, which has already
/// opened the device. An executor never serves two clients. For the loop's thread only.
class ExecutorPool {
 public:
  ExecutorPool(EventLoop& loop, Launcher& launcher, std::function<Command()> command)
      : loop_(loop), launcher_(launcher), command_(std::move(command)) {}
  ~ExecutorPool();

  Result<std::unique_ptr<ExecutorProcess>> take();
  /// Kills it, and reaps it when it has gone.
  void retire(std::unique_ptr<ExecutorProcess> executor);
  /// For when the spare's settings or its hold on the device are out of date.
  void drop_spare();

 private:
  void start_spare();

  EventLoop& loop_;
  Launcher& launcher_;
  const std::function<Command()> command_;
  std::unique_ptr<ExecutorProcess> spare_;
  std::optional<EventLoop::Timer> refill_;
  std::list<std::unique_ptr<ExecutorProcess>> dying_;
};

}  // namespace stoker::agent
