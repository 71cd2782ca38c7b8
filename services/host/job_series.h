#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>

#include "services/contracts/job/job_label.h"

namespace prometheus {
struct MetricFamily;
}

namespace stoker::host {

/// Whether metrics say what each job is called and whose it is. Its random id is always given.
enum class JobNames : std::uint8_t { kWithheld, kShown };

/// A daemon labels at most this many jobs in a metric.
inline constexpr std::size_t kMostLabelledJobs = 64;

/// A metric with series for each job, which come and go with the jobs. Thread-safe.
class JobSeries {
 public:
  enum class Type : std::uint8_t { kGauge, kCounter };
  struct Key {
    job::JobLabel job;
    std::string user;
    /// Any further labels, none of which may hold a user's text.
    std::map<std::string, std::string> labels{};

    auto operator<=>(const Key&) const = default;
  };
  using Values = std::map<Key, double>;

  JobSeries(std::string name, std::string help, Type type)
      : name_(std::move(name)), help_(std::move(help)), type_(type) {}

  /// Replaces every series at once.
  void set(Values values);
  /// Series that differ only in what is withheld are added up.
  prometheus::MetricFamily collect(JobNames names) const;

 private:
  const std::string name_;
  const std::string help_;
  const Type type_;
  mutable std::mutex mutex_;
  Values values_;
};

}  // namespace stoker::host
