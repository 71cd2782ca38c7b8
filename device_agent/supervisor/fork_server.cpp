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

Result<std::unique_ptr<ForkServer>> ForkServer::launch(EventLoop& loop, Launcher& launcher,
                                                       Command command,
                                                       std::function<void(bool)> on_ready) {
  if (::prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) {
    return fail_errno("cannot inherit forked executors");
  }
  STOKER_ASSIGN(ControlSockets sockets, make_control_sockets());
  command.arguments.emplace_back(kAsForkServer);
  command.descriptors = {{kControlDescriptor, sockets.executor.get()}};
  auto made = std::make_unique<ForkServer>(loop);
  STOKER_ASSIGN(made->process_, launcher.start(command));
  made->control_ = std::move(sockets.supervisor);
  made->on_ready_ = std::move(on_ready);
  const auto finish_start = [self = made.get()] { self->finish_start(); };
  STOKER_TRY(loop.watch(made->control_.get(), finish_start));
  made->load_timer_ = loop.after(kLongestLoad, finish_start);
  return made;
}

ForkServer::~ForkServer() { stop_waiting(); }

Result<std::unique_ptr<Process>> ForkServer::start(const Command& command) {
  const auto pass = [&](int number) {
    return send_message(control_.get(), {}, command.descriptors.at(number));
  };
  const pid_t pid =
      pass(STDOUT_FILENO) && pass(kControlDescriptor) ? receive(Deadline::after(kLongestFork)) : -1;
  if (pid <= 0) {
    return fail(Code::kUnavailable, "the process that forks executors has failed");
  }
  return adopt_group_leader(pid);
}

void ForkServer::finish_start() {
  stop_waiting();
  ready_ = receive(Deadline::after(0s)) == 0;
  std::exchange(on_ready_, nullptr)(ready_);
}

void ForkServer::stop_waiting() {
  if (const auto timer = std::exchange(load_timer_, std::nullopt)) {
    loop_.cancel(*timer);
    loop_.unwatch(control_.get());
  }
}

pid_t ForkServer::receive(Deadline deadline) {
  pid_t pid = -1;
  // MSG_TRUNC makes `recv` return the packet's full size, so that the start of a `CrashReport` is
  // not mistaken for a pid.
  return wait_readable(control_.get(), deadline) &&
                 ::recv(control_.get(), &pid, sizeof pid, MSG_TRUNC) == sizeof pid
             ? pid
             : -1;
}

}  // namespace stoker::agent
