#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "common/event_loop.h"
#include "common/process/subprocess.h"
#include "device_agent/executor/control.h"

namespace stoker::agent {

/// The supervisor's handle on one executor process: its control socket, its output and its exit.
/// The process may be stopped or hostile, so no method waits for it. The exception is the
/// destructor, which kills and reaps it. Use it only on the event loop's thread.
class ExecutorProcess {
 public:
  struct Ending {
    ExitStatus status;
    /// It is absent if the executor was killed, or could not send one.
    std::optional<CrashReport> report;
    /// The last kilobyte of its standard output and standard error.
    std::string output;
  };

  static Result<std::unique_ptr<ExecutorProcess>> start(EventLoop& loop, Launcher& launcher,
                                                        Command command);
  explicit ExecutorProcess(EventLoop& loop) : loop_(loop) {}
  ~ExecutorProcess();

  /// Sets the function to call when the process has exited. That function may destroy this object.
  void on_end(std::function<void(const Ending&)> callback) { on_end_ = std::move(callback); }
  /// Queues a message, with a descriptor unless that is null. Messages arrive in the order sent,
  /// and wait here while the socket is full.
  void send(const ControlMessage& message, std::shared_ptr<const Fd> descriptor = nullptr);
  /// Drops the unsent messages and sends SIGKILL. The `on_end` function is called later.
  void kill();

 private:
  void flush();
  /// Logs one chunk of the process's output. Returns false if there was none.
  bool read_output();
  void finish();

  EventLoop& loop_;
  std::unique_ptr<Process> process_;
  Fd control_;
  Fd output_;
  std::deque<std::pair<ControlMessage, std::shared_ptr<const Fd>>> backlog_;
  std::optional<EventLoop::Timer> retry_;
  std::string output_tail_;
  std::size_t logged_ = 0;
  std::function<void(const Ending&)> on_end_;
};

}  // namespace stoker::agent
