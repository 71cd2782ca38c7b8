#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "common/event_loop.h"
#include "common/process/subprocess.h"

namespace stoker::agent {

/// The supervisor's handle on a process that has loaded libtorch and forks executors on request.
/// Loading libtorch takes half a second and dirties about 60 MB. A forked executor skips the wait
/// and shares the memory. The fork server itself never runs a client's code.
///
/// Destroying this kills the fork server, but not the executors that it forked. Use it only on the
/// event loop's thread.
class ForkServer final : public Launcher {
 public:
  /// Starts the process with an executor's `command`. `on_ready` is called once, later, with
  /// whether libtorch loaded in time, and it may destroy the fork server.
  static Result<std::unique_ptr<ForkServer>> launch(EventLoop& loop, Launcher& launcher,
                                                    Command command,
                                                    std::function<void(bool)> on_ready);
  explicit ForkServer(EventLoop& loop) : loop_(loop) {}
  ~ForkServer() override;

  bool ready() const { return ready_; }
  /// Forks an executor, blocking for the few milliseconds that it takes. Only the descriptors of
  /// `command` are used. After a failure, discard the fork server.
  Result<std::unique_ptr<Process>> start(const Command& command) override;

 private:
  void finish_start();
  void stop_waiting();
  /// Reads the next pid from the process. It is negative if none comes by the deadline.
  pid_t receive(Deadline deadline);

  EventLoop& loop_;
  Fd control_;
  std::unique_ptr<Process> process_;
  std::optional<EventLoop::Timer> load_timer_;
  std::function<void(bool)> on_ready_;
  bool ready_ = false;
};

}  // namespace stoker::agent
