#include "device_agent/executor/fork_server_loop.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "device_agent/executor/control.h"

namespace stoker::agent {
namespace {

void write_pid(int descriptor, pid_t pid) {
  if (::write(descriptor, &pid, sizeof pid) != sizeof pid) {
    ::_exit(1);
  }
}

/// Forks twice and lets the middle process exit, so that the supervisor, which is a subreaper,
/// inherits the new process and can wait for it. Like `fork`, it returns 0 in the new process, that
/// process's id in this one, and -1 on failure.
pid_t fork_orphan() {
  const Result<Pipe> pipe = make_pipe();
  const pid_t middle = pipe ? ::fork() : -1;
  if (middle == 0) {
    const pid_t parent = ::getpid();
    const pid_t orphan = ::fork();
    if (orphan != 0) {
      if (orphan > 0) {
        ::setpgid(orphan, orphan);
      }
      write_pid(pipe->write.get(), orphan);
      ::_exit(0);
    }
    // Wait to be inherited, or the middle process's exit would trigger the death signal.
    while (::getppid() == parent) {
      ::sched_yield();
    }
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    return 0;
  }
  int status = 0;
  pid_t orphan = -1;
  const bool told = middle > 0 && ::waitpid(middle, &status, 0) == middle && status == 0 &&
                    ::read(pipe->read.get(), &orphan, sizeof orphan) == sizeof orphan;
  return told ? orphan : -1;
}

}  // namespace

void run_fork_server() {
  // A pid of 0 tells the supervisor that libtorch has loaded.
  write_pid(kControlDescriptor, 0);
  while (true) {
    const auto output = receive_message(kControlDescriptor);
    const auto control = receive_message(kControlDescriptor);
    if (!output || !control) {
      ::_exit(0);
    }
    const pid_t executor = fork_orphan();
    if (executor == 0) {
      ::dup2(output->second.get(), STDOUT_FILENO);
      ::dup2(output->second.get(), STDERR_FILENO);
      ::dup2(control->second.get(), kControlDescriptor);
      return;
    }
    write_pid(kControlDescriptor, executor);
  }
}

}  // namespace stoker::agent
