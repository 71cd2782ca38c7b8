#include "device_agent/supervisor/fork_server.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/process/child_process.h"
#include "device_agent/executor/control.h"

namespace stoker::agent {
namespace {

/// How long a client's request waits for the fork server to load libtorch. After that, the client's
/// executor loads it for itself.
constexpr Duration kLongestLoad = 15s;
/// How long the event loop may block for a fork, which normally takes a few milliseconds.
constexpr Duration kLongestFork = 2s;

}  // namespace

Result<std::unique_ptr<ExecutorTemplate>> ExecutorTemplate::launch(
    EventLoop& loop, Launcher& launcher, Command command, std::function<void(bool)> settled) {
  if (::prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) {
    return fail_errno("cannot inherit forked executors");
  }
  STOKER_ASSIGN(ControlSockets sockets, make_control_sockets());
  command.arguments.emplace_back(kAsTemplate);
  command.descriptors = {{kControlDescriptor, sockets.executor.get()}};
  auto made = std::make_unique<ExecutorTemplate>(loop);
  STOKER_ASSIGN(made->process_, launcher.start(command));
  made->control_ = std::move(sockets.supervisor);
  made->settled_ = std::move(settled);
  const auto settle = [self = made.get()] { self->settle(); };
  STOKER_TRY(loop.watch(made->control_.get(), settle));
  made->patience_ = loop.after(kLongestLoad, settle);
  return made;
}

ExecutorTemplate::~ExecutorTemplate() { stop_waiting(); }

Result<std::unique_ptr<Process>> ExecutorTemplate::start(const Command& command) {
  const auto pass = [&](int number) {
    return send_order(control_.get(), {}, command.descriptors.at(number));
  };
  const pid_t pid =
      pass(STDOUT_FILENO) && pass(kControlDescriptor) ? receive(Deadline::after(kLongestFork)) : -1;
  if (pid <= 0) {
    return fail(Code::kUnavailable, "the process that forks executors has failed");
  }
  return adopt_group_leader(pid);
}

void ExecutorTemplate::settle() {
  stop_waiting();
  ready_ = receive(Deadline::after(0s)) == 0;
  std::exchange(settled_, nullptr)(ready_);
}

void ExecutorTemplate::stop_waiting() {
  if (const auto timer = std::exchange(patience_, std::nullopt)) {
    loop_.cancel(*timer);
    loop_.unwatch(control_.get());
  }
}

pid_t ExecutorTemplate::receive(Deadline deadline) {
  pid_t pid = -1;
  // MSG_TRUNC makes `recv` return the packet's full size, so that the start of a `CrashReport` is
  // not mistaken for a pid.
  return wait_readable(control_.get(), deadline) &&
                 ::recv(control_.get(), &pid, sizeof pid, MSG_TRUNC) == sizeof pid
             ? pid
             : -1;
}

}  // namespace stoker::agent
