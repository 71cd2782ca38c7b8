#include "services/cli/jobs.h"

#include <unistd.h>

#include <algorithm>

#include "common/text.h"
#include "services/cli/foreground.h"
#include "services/cli/job_views.h"
#include "services/cli/readings.h"
#include "services/stack/job_history.h"

namespace stoker::cli {
namespace {

constexpr std::size_t kShortestIdPrefix = 4;
constexpr std::size_t kMostProblemsPrinted = 5;

Result<std::vector<job::StoredJob>> readable_jobs() {
  STOKER_ASSIGN(const Home home, own_home());
  JobListing listing = read_jobs(home, WhichJobs::kAll);
  const std::size_t printed = std::min(listing.problems.size(), kMostProblemsPrinted);
  for (const std::string& problem : std::span(listing.problems).first(printed)) {
    say(fmt::format("stoker: left out: {}\n", printable(problem)));
  }
  if (listing.problems.size() > printed) {
    say(fmt::format("stoker: left out {} more\n", listing.problems.size() - printed));
  }
  return std::move(listing.jobs);
}

void print_jobs_json(const Json& report) {
  fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
}

Result<job::StoredJob> find_job(std::vector<job::StoredJob> jobs, const std::string& wanted) {
  // This user's jobs come first, so that another's job of the same name does not hide them.
  std::ranges::stable_partition(
      jobs, [](const job::StoredJob& stored) { return stored.record.user == ::geteuid(); });
  const std::string name = job::bounded_name(wanted);
  auto found =
      std::ranges::find(jobs, wanted, [](const job::StoredJob& one) { return one.record.id; });
  if (found == jobs.end()) {
    found =
        std::ranges::find(jobs, name, [](const job::StoredJob& one) { return one.record.name; });
  }
  if (found != jobs.end()) {
    return *found;
  }
  std::erase_if(jobs, [&wanted](const job::StoredJob& stored) {
    return wanted.size() < kShortestIdPrefix || !stored.record.id.starts_with(wanted);
  });
  if (jobs.size() == 1) {
    return jobs.front();
  }
  return jobs.empty() ? fail(Code::kNotFound,
                             R"(no job on this host has the name or id "{}"; see `stoker jobs`)",
                             printable(wanted))
                      : fail(Code::kInvalidArgument,
                             R"(the ids of {} jobs start with "{}"; give more of one)", jobs.size(),
                             printable(wanted));
}

}  // namespace

Result<int> list_jobs(bool as_json) {
  STOKER_ASSIGN(std::vector<job::StoredJob> jobs, readable_jobs());
  std::ranges::stable_partition(jobs, &job::StoredJob::is_live);
  if (as_json) {
    Json described = Json::array();
    std::ranges::transform(jobs, std::back_inserter(described), job_as_json);
    print_jobs_json({{"jobs", std::move(described)}});
  } else {
    fmt::print("{}",
               jobs.empty() ? "no job has run under `stoker run` on this host\n" : job_table(jobs));
  }
  return 0;
}

Result<int> show_job(const std::string& name, bool as_json) {
  STOKER_ASSIGN(std::vector<job::StoredJob> jobs, readable_jobs());
  STOKER_ASSIGN(const job::StoredJob stored, find_job(std::move(jobs), name));
  if (as_json) {
    print_jobs_json(job_as_json(stored));
  } else {
    fmt::print("{}", job_timeline(stored));
  }
  return 0;
}

}  // namespace stoker::cli
