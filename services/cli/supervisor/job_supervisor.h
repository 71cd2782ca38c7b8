#pragma once

#include <string>

#include "services/cli/foreground.h"
#include "services/cli/supervisor/hang_watch.h"
#include "services/contracts/job/job_record.h"
#include "services/stack/home.h"

namespace stoker::cli {

struct SupervisorOptions {
  /// Its environment must have STOKER_RUN_ID.
  Command command;
  std::string name;
  int restarts = 0;
  bool keeps_standbys = true;
  HangLimit hang_limit;
};

struct JobOutcome {
  job::JobRecord record;
  ExitStatus status;
};

/// Runs a job's command until it finishes, is stopped or is given up, and keeps the host's record
/// of the job up to date meanwhile. It fails only if the first attempt cannot be started.
/// docs/jobs/internals.md follows a failure through the code.
Result<JobOutcome> supervise(Foreground& foreground, const Home& home, SupervisorOptions options);

}  // namespace stoker::cli
