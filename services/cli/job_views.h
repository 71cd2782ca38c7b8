#pragma once

#include <span>
#include <string>

#include "services/cli/json.h"
#include "services/contracts/job/stored_job.h"

/// How `stoker jobs` and `stoker top` show stored jobs.
namespace stoker::cli {

/// Returns as much of a job's id as listings give.
std::string short_id(std::string_view id);

/// Returns a heading and a line for each job.
std::string job_table(std::span<const job::StoredJob> jobs);

/// Returns a table for a screen of 80 columns, in which a job's last failure has a line of its own.
std::string narrow_job_table(std::span<const job::StoredJob> jobs);

/// Gives one job in full, with a bar for each attempt that shows where its seconds went.
std::string job_timeline(const job::StoredJob& stored);

Json job_as_json(const job::StoredJob& stored);

}  // namespace stoker::cli
