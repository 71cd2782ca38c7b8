#pragma once

#include <vector>

#include "services/cli/supervisor/process_table.h"

namespace stoker::cli {

/// Whether the signal asks a job to end, where SIGUSR1 and SIGUSR2 only tell it something.
bool is_stop_signal(int signal);

/// Returns those of a job's processes that must be sent a signal, so that the job gets it once.
/// `root` is the parent of its topmost ones.
///
/// A process that handles the signal is trusted to pass it on, as torchrun does. One that does not
/// handle it cannot, so its children get it too. The same goes for the command that a shell runs in
/// the foreground, since the shell runs no trap until that has ended.
std::vector<const ProcessInfo*> signal_targets(const ProcessTable& job, pid_t root, int signal);

}  // namespace stoker::cli
