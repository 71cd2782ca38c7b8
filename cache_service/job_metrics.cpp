#include "cache_service/job_metrics.h"

#include <unistd.h>

#include "common/catching.h"
#include "services/stack/job_history.h"
#include "services/stack/user.h"

namespace stoker::cache {

JobMetrics::JobMetrics(const host::Context& context)
    : home_(context.home),
      clock_(context.clock),
      live_(context.metrics.gauge("stoker_jobs_live", "Jobs whose `stoker run` is running")),
      attempt_(context.metrics.job_series("stoker_job_attempt", "A job's attempt, from 1")),
      step_(context.metrics.job_series("stoker_job_step", "The last step that a job finished")),
      step_age_(context.metrics.job_series("stoker_job_step_age_seconds",
                                           "The time since a job last finished a step")),
      hung_(context.metrics.job_series("stoker_job_hung",
                                       "1 while a job hangs and will not be restarted")),
      goodput_(context.metrics.job_series("stoker_job_goodput_ratio",
                                          "A job's seconds of training over all its seconds")),
      spent_(context.metrics.job_series(
          "stoker_job_spent_seconds",
          "A job's time, by `part`. A failure moves some from training to repeating")),
      lost_(context.metrics.job_series("stoker_job_lost_seconds", "What a job's failures cost")),
      failures_(context.metrics.job_series("stoker_job_failures_total",
                                           "A job's attempts that failed, by `cause`",
                                           host::JobSeries::Type::kCounter)) {
  context.loop.every(1s, [this] {
    if (!is_reading_.exchange(true) && !catching([this] {
          reader_.submit([this] {
            run_or_report([this] { update(); });
            is_reading_ = false;
          });
        })) {
      is_reading_ = false;
    }
  });
}

void JobMetrics::update() {
  std::vector<job::StoredJob> jobs = read_jobs(home_, WhichJobs::kLive).jobs;
  // A user's own cache must not publish what the user may see of other people's jobs.
  std::erase_if(jobs, [this](const job::StoredJob& stored) {
    return !home_.is_system() && stored.record.user != ::geteuid();
  });
  std::map<host::JobSeries*, host::JobSeries::Values> values;
  // The oldest jobs keep their series, so that a burst of short ones cannot push them out.
  for (const job::StoredJob& stored :
       std::span(jobs).last(std::min(jobs.size(), host::kMostLabelledJobs))) {
    const job::JobRecord& record = stored.record;
    if (!user_names_.contains(record.user)) {
      user_names_[record.user] = user_name(record.user);
    }
    const auto add = [&](host::JobSeries& series, auto value, host::Labels labels = {}) {
      values[&series][{{job::bounded_name(record.id), record.name},
                       user_names_[record.user],
                       std::move(labels)}] = static_cast<double>(value);
    };
    const job::AttemptTotals totals = stored.totals();
    add(attempt_, totals.attempts);
    add(hung_, record.is_hung);
    add(lost_, totals.seconds_lost);
    if (totals.last_step) {
      add(step_, *totals.last_step);
    }
    if (record.last_step_at) {
      add(step_age_, std::max(0.0, to_seconds(clock_.wall() - *record.last_step_at)));
    }
    if (const std::optional<double> goodput = totals.goodput()) {
      add(goodput_, *goodput);
    }
    for (const job::TimePart& part : job::kTimeParts) {
      add(spent_, totals.seconds.*part.seconds, {{"part", std::string(part.name)}});
    }
    for (std::size_t cause = 0; cause < totals.by_cause.size(); ++cause) {
      if (job::is_failure(static_cast<job::Cause>(cause))) {
        add(failures_, totals.by_cause.at(cause),
            {{"cause", std::string(job::kCauseNames.at(cause))}});
      }
    }
  }
  for (host::JobSeries* series :
       {&attempt_, &step_, &step_age_, &hung_, &goodput_, &spent_, &lost_, &failures_}) {
    series->set(std::move(values[series]));
  }
  live_.Set(static_cast<double>(jobs.size()));
}

}  // namespace stoker::cache
