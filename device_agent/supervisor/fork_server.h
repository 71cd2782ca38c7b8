#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "common/event_loop.h"
#include "common/process/subprocess.h"

namespace stoker::agent {

/// A process that has loaded libtorch, and starts executors by forking. Loading takes half a second
/// and dirties about 60 MB, which they are then spared. It never runs a client's code. For the
/// loop's thread only.
class ExecutorTemplate final : public Launcher {
 public:
  /// `settled` is told once whether it can be used, and may destroy it.
  static Result<std::unique_ptr<ExecutorTemplate>> launch(EventLoop& loop, Launcher& launcher,
                                                          Command command,
                                                          std::function<void(bool)> settled);
  explicit ExecutorTemplate(EventLoop& loop) : loop_(loop) {}
  ~ExecutorTemplate() override;

  bool ready() const { return ready_; }
  /// Takes only the descriptors from `command`. After a failure it is of no more use.
  Result<std::unique_ptr<Process>> start(const Command& command) override;

 private:
  void settle();
  void stop_waiting();
  /// Negative if there is none by the deadline.
  pid_t receive(Deadline deadline);

  EventLoop& loop_;
  Fd control_;
  std::unique_ptr<Process> process_;
  std::optional<EventLoop::Timer> patience_;
  std::function<void(bool)> settled_;
  bool ready_ = false;
};

}  // namespace stoker::agent
