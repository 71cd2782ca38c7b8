#pragma once

#include <optional>
#include <string>
#include <vector>

#include "services/cli/supervisor/member.h"
#include "services/cli/supervisor/oom_watch.h"
#include "services/contracts/job/job_record.h"

namespace stoker::cli {

/// What one rank was doing when its job was found to hang.
struct HungRank {
  int rank = 0;
  bool is_stopped = false;
  /// Whether it was waiting for its peers or its device.
  bool is_waiting = false;
  /// How many collectives it had begun, or -1 if it did not say.
  std::int64_t collectives = -1;
};

/// Why an attempt failed, as one node sees it.
struct Failure {
  job::Cause cause = job::Cause::kExit;
  std::optional<int> rank;
  std::string ending;
  std::string exception;
  /// Whether the exception tells only that a peer has gone.
  bool lost_peer = false;
  /// Whether a promoted standby proved wrong, for which no node counts a restart.
  bool needs_cold_start = false;
  std::vector<HungRank> hung_ranks;

  /// These two are not shared with other nodes.
  Instant at;
  std::optional<ExitStatus> status;
};

/// Returns the member whose failure came first, or null if none has failed. One that only lost its
/// peer comes after all others, and those that `stoker run` killed do not count.
const Member* first_to_fail(const Members& members);

/// Describes the end of an attempt that did not hang. `command` is how its command ended, and is
/// absent if that still runs, in which case a member must have failed.
Failure describe_crash(const Members& members, std::optional<ExitStatus> command, OomWatch& oom);

/// Returns the rank that holds the others up: one that is stopped, or is not in the collective
/// where they wait. It returns nothing if no rank stands out.
std::optional<int> rank_at_fault(const std::vector<HungRank>& ranks, int world_size);

/// These turn a failure into a line of news for the other nodes, and back.
std::string to_news(const Failure& failure);
std::vector<Failure> from_news(const std::vector<std::string>& lines);

}  // namespace stoker::cli
