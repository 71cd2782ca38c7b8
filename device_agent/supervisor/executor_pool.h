#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "device_agent/supervisor/executor_process.h"
#include "device_agent/supervisor/fork_server.h"

namespace stoker::agent {

/// Starts the executors of one device. After the first is taken, the pool keeps a spare that has
/// already opened the device, so that a new client or a recovery does not wait for the driver. An
/// executor serves only one client, and is never given back.
///
/// The loop and the launcher must outlive the pool. Use it only on the loop's thread.
class ExecutorPool {
 public:
  /// `command` is called for each new process, so that it reflects the current settings.
  ExecutorPool(EventLoop& loop, Launcher& launcher, std::function<Command()> command)
      : loop_(loop), launcher_(launcher), command_(std::move(command)) {}
  ~ExecutorPool();

  /// Returns the spare, or a new executor if there is none.
  Result<std::unique_ptr<ExecutorProcess>> take();
  /// Returns an executor from the fork server, with libtorch already loaded. If there is no working
  /// fork server, it does what `take` does.
  Result<std::unique_ptr<ExecutorProcess>> take_for_models();
  /// Starts the fork server if there is none, and calls `then` once it is ready or has failed. Do
  /// not use it for a device with a driver, since a driver does not survive a fork.
  void start_fork_server(std::function<void()> then);
  bool has_fork_server() const { return fork_server_ && fork_server_->ready(); }
  /// Kills the executor, which may be null, and reaps it later without blocking.
  void retire(std::unique_ptr<ExecutorProcess> executor);
  /// Ends the spare and the fork server. Call it when the settings that they started with have
  /// changed, or the device that they opened is lost.
  void drop_spare();

 private:
  void start_spare();
  void finish_fork_server_start(bool usable);

  EventLoop& loop_;
  Launcher& launcher_;
  const std::function<Command()> command_;
  std::unique_ptr<ExecutorProcess> spare_;
  std::optional<EventLoop::Timer> refill_;
  std::unique_ptr<ForkServer> fork_server_;
  std::vector<std::function<void()>> awaiting_fork_server_;
  std::list<std::unique_ptr<ExecutorProcess>> dying_;
};

}  // namespace stoker::agent
