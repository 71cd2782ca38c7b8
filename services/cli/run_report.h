#pragma once

#include <istream>
#include <string>

#include "services/contracts/job/job_record.h"

namespace stoker::cli {

/// Sums up a job: its goodput, what each failure cost, and what it compiled. In `log`, `stoker-c++`
/// and the PyTorch adapters have written one line of JSON for each lookup. Returns a few lines for
/// a person, or one of JSON.
std::string report_run(std::istream& log, const job::JobRecord& job, bool as_json);

}  // namespace stoker::cli
