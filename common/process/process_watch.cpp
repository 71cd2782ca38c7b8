#include "common/process/process_watch.h"

#include <sys/syscall.h>
#include <unistd.h>

namespace stoker {

Result<Fd> watch_process(pid_t pid) {
  Fd fd(static_cast<int>(::syscall(SYS_pidfd_open, pid, 0)));
  if (!fd) {
    return fail_errno("cannot watch process {}", pid);
  }
  return fd;
}

}  // namespace stoker
