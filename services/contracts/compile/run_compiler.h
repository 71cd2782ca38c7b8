#pragma once

#include <stop_token>
#include <string>

#include "common/process/subprocess.h"

namespace stoker::compile {

/// Says when to stop waiting for a build: at a deadline, or on a stop request. By default, never.
struct WaitLimit {
  Deadline deadline = Deadline::never();
  std::stop_token stop{};

  /// `Timeout` once the deadline has passed. `Cancelled` after a stop request, or an interrupt such
  /// as Ctrl-C.
  Status check() const;
};

/// How often a waiting thread checks its `WaitLimit`.
inline constexpr Duration kWaitPollPeriod = 20ms;

struct CompilerRun {
  ExitStatus status;
  std::string log;  ///< Standard output and standard error, interleaved.
};

/// Reads a process's output from the descriptor `output` until the process ends, or until it prints
/// `end_mark` if that is not empty. The mark is left in the result. Fails if `wait_limit` runs out,
/// and with `Overloaded` beyond `limit` bytes.
Result<std::string> read_log(Process& process, int output, const WaitLimit& wait_limit, Bytes limit,
                             std::string_view end_mark = {});

/// Runs a compiler to its end. One that exits with a failure is not an error here; see `status`.
/// The compiler and its children are killed if `wait_limit` runs out, or if they print more than
/// `log_limit`, which gives `Overloaded`.
Result<CompilerRun> run_compiler(Launcher& launcher, Command command, const WaitLimit& wait_limit,
                                 Bytes log_limit);

}  // namespace stoker::compile
