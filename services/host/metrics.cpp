#include "services/host/metrics.h"

#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

namespace stoker::host {

Metrics::Metrics() : registry_(std::make_unique<prometheus::Registry>()) {}

Metrics::~Metrics() = default;

Counter& Metrics::counter(const std::string& name, const std::string& help, const Labels& labels) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(*registry_).Add(labels);
}

Gauge& Metrics::gauge(const std::string& name, const std::string& help, const Labels& labels) {
  return prometheus::BuildGauge().Name(name).Help(help).Register(*registry_).Add(labels);
}

Histogram& Metrics::histogram(const std::string& name, const std::string& help,
                              const Labels& labels) {
  const Histogram::BucketBoundaries buckets{1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3,
                                            1,    3,    10,   30,   100,  300,  600};
  return prometheus::BuildHistogram()
      .Name(name)
      .Help(help)
      .Register(*registry_)
      .Add(labels, buckets);
}

JobSeries& Metrics::job_series(const std::string& name, const std::string& help,
                               JobSeries::Type type) {
  const std::scoped_lock lock(mutex_);
  return job_series_.emplace_back(name, help, type);
}

std::string Metrics::render(JobNames names) const {
  std::vector<prometheus::MetricFamily> families = registry_->Collect();
  for (const std::scoped_lock lock(mutex_); const JobSeries& series : job_series_) {
    families.push_back(series.collect(names));
  }
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace stoker::host
