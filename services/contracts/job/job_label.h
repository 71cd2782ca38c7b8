#pragma once

#include <span>
#include <string>

namespace stoker::job {

/// Says which job a client belongs to, for a daemon's log and metrics. It is the client's own word.
struct JobLabel {
  /// The id of its `stoker run`. It is empty for a job that runs without one.
  std::string id;
  std::string name;

  auto operator<=>(const JobLabel&) const = default;
};

/// Names a job for the first script or Python module in its command, or else for its program. No
/// other argument is used, since other users see the name and any argument may be a secret.
std::string name_of_command(std::span<const std::string> command);

/// Takes the label from STOKER_RUN_ID and STOKER_JOB_NAME, or else from this process's command.
JobLabel label_of_this_process();

}  // namespace stoker::job
