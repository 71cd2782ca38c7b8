#pragma once

#include <string>
#include <vector>

#include "common/fd.h"
#include "services/contracts/job/stored_job.h"
#include "services/stack/home.h"

/// The records of a host's jobs. They are plain files, which `stoker run` writes and no daemon is
/// needed for. A private stack has them in its home. The system's stack has all its users' in one
/// sticky folder, where a file's owner is the only word on whose job it is.
namespace stoker {

/// When a job starts, its user's oldest ended jobs are removed to leave this many.
inline constexpr std::size_t kMostJobsKept = 200;

/// Keeps one job's record up to date. The job counts as live from the first `publish` until one
/// with an exit status, or until this object or its process ends. It starts no thread. Not
/// thread-safe.
class JobPublisher {
 public:
  explicit JobPublisher(const Home& home);

  /// Replaces the record, so that a reader sees the old one or the new. Nothing is synced. A call
  /// that brings only new times and steps is skipped if writing would take over 1% of the time, as
  /// it can on NFS. Only the newest `job::kMostAttemptsKept` attempts may still change.
  ///
  /// Only the first failure is returned, so the caller may print any error. Later calls try again.
  Status publish(const job::JobRecord& job);

 private:
  /// Whether `job` has news that should not wait, such as the end of an attempt.
  bool is_urgent(const job::JobRecord& job) const;
  void take_newest(const job::JobRecord& job);
  Status write();
  Status lock();

  Home home_;
  Path folder_;
  Fd lock_;
  job::StoredJob stored_;
  /// What the private file holds, which seldom changes.
  std::string private_text_;
  Deadline next_write_ = Deadline::after({});
  bool has_failed_ = false;
};

struct JobListing {
  /// Newest first.
  std::vector<job::StoredJob> jobs;
  /// One message for each record or folder that could not be read.
  std::vector<std::string> problems;
};

enum class WhichJobs : std::uint8_t { kAll, kLive };

/// Reads the jobs that this user may see. Do not call it in a process that has a `JobPublisher`,
/// since looking at a lock of one's own releases it.
JobListing read_jobs(const Home& home, WhichJobs which);

}  // namespace stoker
