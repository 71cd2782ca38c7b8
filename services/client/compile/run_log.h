#pragma once

#include <string>

#include "common/fd.h"
#include "common/process/subprocess.h"

/// The run log is the file that STOKER_RUN_LOG names. Each compile appends a line to it, from which
/// `stoker run` makes its report.
///
/// The log of `stoker run` is a memfd, so that nothing is left behind however the run ends, and its
/// path is /proc/PID/fd/N. On another node, or once the pid has been reused, that path leads to an
/// unrelated file. So the memfd's name holds a random STOKER_RUN_ID, which every writer checks
/// first, both here and in python/stoker/_compile/run_log.py.
namespace stoker::compile {

/// Makes a run's log, and adds the variables by which its processes find it. The log lasts while
/// the descriptor is open.
Fd create_run_log(Environment& environment);

/// Opens the log for appending. The result is not open if there is no log, or if the path leads to
/// an unrelated file.
Fd open_run_log(const std::string& path, const std::string& run_id);

}  // namespace stoker::compile
