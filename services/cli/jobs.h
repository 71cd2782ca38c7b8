#pragma once

#include <string>

#include "common/result.h"

namespace stoker::cli {

/// Lists the host's jobs: the live ones, and then the past ones, each newest first.
Result<int> list_jobs(bool as_json);

/// Shows the job with that id, or the newest with that name, or the one whose id starts that way.
Result<int> show_job(const std::string& name, bool as_json);

}  // namespace stoker::cli
