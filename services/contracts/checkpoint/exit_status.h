#pragma once

#include <functional>

#include "common/fd.h"

/// Ties a process's exit status to its checkpoints. All of this is thread-safe, and a forked child
/// starts with a clean slate.
namespace stoker::checkpoint {

/// Makes the process exit with 1 if it would have exited with 0. This is for a step that is lost
/// when no caller is left to be told.
void fail_at_exit();

/// Has `task` called when the process exits, before its status is settled.
void run_at_exit(std::function<void()> task);

/// A pipe that gets one byte when this process exits with 0. By it a stager learns that a job has
/// succeeded and needs no restart.
Result<Fd> success_pipe();

}  // namespace stoker::checkpoint
