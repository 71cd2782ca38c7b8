#pragma once

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/labels.h>

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "services/host/job_series.h"

namespace prometheus {
class Registry;
}

namespace stoker::host {

using prometheus::Counter;
using prometheus::Gauge;
using prometheus::Histogram;
using prometheus::Labels;

/// A daemon's metrics. The counters, gauges and histograms that it returns live as long as it does,
/// and all are thread-safe. Asking again with the same name and labels gives the same one. Ask at
/// start-up, so that every series is exported from zero. Never put a user's text in a label, since
/// each value makes a series for good; only those of `job_series` go away.
class Metrics {
 public:
  Metrics();
  ~Metrics();

  Counter& counter(const std::string& name, const std::string& help, const Labels& labels = {});
  Gauge& gauge(const std::string& name, const std::string& help, const Labels& labels = {});
  /// Returns a histogram of seconds, with buckets from 100 µs to 10 minutes.
  Histogram& histogram(const std::string& name, const std::string& help, const Labels& labels = {});

  /// Adds a metric that is labelled by job. Ask only once for each name.
  JobSeries& job_series(const std::string& name, const std::string& help,
                        JobSeries::Type type = JobSeries::Type::kGauge);

  /// Returns every metric in Prometheus's text format.
  std::string render(JobNames names) const;

 private:
  std::unique_ptr<prometheus::Registry> registry_;
  mutable std::mutex mutex_;  ///< Guards the list below.
  std::list<JobSeries> job_series_;
};

}  // namespace stoker::host
