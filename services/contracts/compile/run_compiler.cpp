#include "services/contracts/compile/run_compiler.h"

#include <unistd.h>

#include <array>
#include <csignal>

#include "common/fd.h"
#include "services/rpc/await.h"

namespace stoker::compile {

Status WaitLimit::check() const {
  if (stop.stop_requested()) {
    return fail(Code::kCancelled, "the build was cancelled");
  }
  if (deadline.expired()) {
    return fail(Code::kTimeout, "the build did not finish in time");
  }
  return rpc::check_interrupt();
}

Result<std::string> read_log(Process& process, int output, const WaitLimit& wait_limit, Bytes limit,
                             std::string_view end_mark) {
  std::string log;
  std::array<char, 16384> chunk{};
  for (ssize_t count = 1; count > 0 && (end_mark.empty() || !log.ends_with(end_mark));) {
    STOKER_TRY(wait_limit.check());
    if (wait_readable(output, Deadline::after(kWaitPollPeriod))) {
      count = TEMP_FAILURE_RETRY(::read(output, chunk.data(), chunk.size()));
      log.append(chunk.data(), static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
    } else if (wait_readable(process.exit_descriptor(), Deadline::after(0s))) {
      // The process has ended but the pipe is still open, held either by its children or by a fork
      // of this process. Kill the children, and read only what is already in the pipe.
      process.signal(SIGKILL);
      count = wait_readable(output, Deadline::after(0s)) ? 1 : 0;
    }
    if (log.size() > limit.count) {
      return fail(Code::kOverloaded, "the compiler printed more than {}", limit);
    }
  }
  return log;
}

Result<CompilerRun> run_compiler(Launcher& launcher, Command command, const WaitLimit& wait_limit,
                                 Bytes log_limit) {
  STOKER_ASSIGN(Pipe output, make_pipe());
  command.descriptors = {{STDOUT_FILENO, output.write.get()}, {STDERR_FILENO, output.write.get()}};
  command.own_session = true;
  command.die_with_parent = true;
  STOKER_ASSIGN(const auto process, launcher.start(command));
  output.write.reset();

  CompilerRun run;
  STOKER_ASSIGN(run.log, read_log(*process, output.read.get(), wait_limit, log_limit));
  STOKER_ASSIGN(run.status, process->wait(wait_limit.deadline));
  return run;
}

}  // namespace stoker::compile
