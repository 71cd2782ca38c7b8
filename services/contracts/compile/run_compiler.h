#pragma once

#include <stop_token>
#include <string>

#include "common/process/subprocess.h"

namespace stoker::compile {

/// When a caller stops waiting for a build.
struct WaitLimit {
  Deadline deadline = Deadline::never();
  std::stop_token stop{};

  /// `Timeout` or `Cancelled` once it has run out, which an interrupt also brings about.
  Status check() const;
};

/// How often a waiting thread checks its wait_limit.
inline constexpr Duration kWaitPollPeriod = 20ms;

struct CompilerRun {
  ExitStatus status;
  std::string log;  ///< Standard output and standard error, interleaved.
};

/// Reads what a process prints until it has ended, or has printed an `end_mark` that is not empty.
Result<std::string> read_log(Process& process, int output, const WaitLimit& wait_limit, Bytes limit,
                             std::string_view end_mark = {});

/// Runs a compiler to its end. It and its children are killed when wait_limit runs out, or when
/// they have printed more than `log_limit` (`Overloaded`).
Result<CompilerRun> run_compiler(Launcher& launcher, Command command, const WaitLimit& wait_limit,
                                 Bytes log_limit);

}  // namespace stoker::compile
