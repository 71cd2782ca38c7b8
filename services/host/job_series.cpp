#include "services/host/job_series.h"

#include <prometheus/metric_family.h>

namespace stoker::host {

void JobSeries::set(Values values) {
  const std::scoped_lock lock(mutex_);
  values_ = std::move(values);
}

prometheus::MetricFamily JobSeries::collect(JobNames names) const {
  std::map<std::map<std::string, std::string>, double> sums;
  for (const std::scoped_lock lock(mutex_); const auto& [key, value] : values_) {
    // Prometheus keeps the label `job` for itself.
    std::map<std::string, std::string> labels = key.labels;
    labels["job_id"] = key.job.id;
    if (names == JobNames::kShown) {
      labels["job_name"] = key.job.name;
      labels["user"] = key.user;
    }
    sums[labels] += value;
  }
  using prometheus::MetricType;
  prometheus::MetricFamily family{
      name_, help_, type_ == Type::kCounter ? MetricType::Counter : MetricType::Gauge, {}};
  for (const auto& [labels, value] : sums) {
    prometheus::ClientMetric& series = family.metric.emplace_back();
    for (const auto& [name, text] : labels) {
      series.label.push_back({name, text});
    }
    (type_ == Type::kCounter ? series.counter.value : series.gauge.value) = value;
  }
  return family;
}

}  // namespace stoker::host
