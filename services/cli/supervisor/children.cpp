#include "services/cli/supervisor/children.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include "services/cli/supervisor/process_table.h"

namespace stoker::cli {

Children::Children() { ::prctl(PR_SET_CHILD_SUBREAPER, 1); }

Result<pid_t> Children::start(const Command& command) {
  STOKER_ASSIGN(auto process, local_launcher().start(command));
  const pid_t pid = process->pid();
  started_[pid] = std::move(process);
  return pid;
}

std::map<pid_t, ExitStatus> Children::reap() {
  std::map<pid_t, ExitStatus> ended;
  while (true) {
    // This only looks, since a `Process` must reap its own child.
    siginfo_t child{};
    if (::waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) != 0 || child.si_pid == 0) {
      return ended;
    }
    if (const auto own = started_.extract(child.si_pid)) {
      ended[child.si_pid] = *own.mapped()->wait(Deadline::never());
    } else {
      int status = 0;
      ::waitpid(child.si_pid, &status, 0);
      ended[child.si_pid] = exit_status_of(status);
    }
  }
}

}  // namespace stoker::cli
