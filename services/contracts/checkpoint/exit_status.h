#pragma once

#include <functional>

#include "common/fd.h"

/// Makes a process's exit status reflect what became of its checkpoints. All of this is
/// thread-safe. A forked child inherits none of what its parent has registered.
namespace stoker::checkpoint {

/// Makes the process exit with 1 if it would have exited with 0. This is for a step that is lost
/// when no caller is left to be told.
void fail_at_exit();

/// Has `task` called when the process exits, early enough for it to call `fail_at_exit`.
void run_at_exit(std::function<void()> task);

/// Returns the read end of a pipe that gets one byte when this process exits with 0. A stager
/// learns from it that a job has succeeded, and that no restart will need its slots.
Result<Fd> success_pipe();

}  // namespace stoker::checkpoint
