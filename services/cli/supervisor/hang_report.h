#pragma once

#include <string>
#include <vector>

#include "services/cli/supervisor/job_processes.h"

namespace stoker::cli {

/// Makes a folder for one hang's files under `parent`, where only the newest few are kept.
Path make_hang_folder(const Path& parent, const std::string& name);

/// Has each rank write its Python stacks and save its flight recorder in `folder`, and waits a few
/// seconds for that. Returns a text that shows each distinct stack once, with its ranks.
///
/// A stopped rank can write only if it is continued, which is done only if `is_doomed`.
std::string collect_stacks(JobProcesses& processes, const std::vector<Member*>& ranks,
                           const Path& folder, bool is_doomed);

}  // namespace stoker::cli
