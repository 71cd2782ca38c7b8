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

/// The supervisor's end of one executor. Nothing here waits for the process, which may be stopped
/// or hostile, except the destructor, which kills and reaps it. For the loop's thread only.
class ExecutorProcess {
 public:
  struct Ending {
    ExitStatus status;
    std::optional<Report> report;
    /// The end of what it printed.
    std::string output;
  };

  static Result<std::unique_ptr<ExecutorProcess>> start(EventLoop& loop, Launcher& launcher,
                                                        Command command);
  explicit ExecutorProcess(EventLoop& loop) : loop_(loop) {}
  ~ExecutorProcess();

  /// The callback may destroy this object.
  void on_end(std::function<void(const Ending&)> callback) { on_end_ = std::move(callback); }
  /// Orders arrive in sequence. `descriptor` is null if the order has none.
  void send(const Order& order, std::shared_ptr<const Fd> descriptor = nullptr);
  void kill();

 private:
  void flush();
  bool read_output();
  void finish();

  EventLoop& loop_;
  std::unique_ptr<Process> process_;
  Fd control_;
  Fd output_;
  std::deque<std::pair<Order, std::shared_ptr<const Fd>>> backlog_;
  std::optional<EventLoop::Timer> retry_;
  std::string output_tail_;
  std::size_t logged_ = 0;
  std::function<void(const Ending&)> on_end_;
};

}  // namespace stoker::agent
