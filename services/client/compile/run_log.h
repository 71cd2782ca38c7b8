#pragma once

#include <string>

#include "common/fd.h"
#include "common/process/subprocess.h"

/// The file, named by STOKER_RUN_LOG, to which each compile appends a line.
///
/// That of `stoker run` has no name, so that nothing is left behind however the run ends. It is
/// reached as /proc/PID/fd/N. On another node, or once the pid is reused, that path is a stranger's
/// file. So the file is labelled with a random STOKER_RUN_ID, which every writer checks, here and
/// in python/stoker/_compile/run_log.py.
namespace stoker::compile {

/// Makes the log of a run, and adds the variables by which the run's processes find it.
Fd create_run_log(Environment& environment);

/// For appending. Closed if there is no log, or if the path leads to a stranger's file.
Fd open_run_log(const std::string& path, const std::string& run_id);

}  // namespace stoker::compile
