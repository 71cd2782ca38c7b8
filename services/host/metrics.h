#pragma once

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/labels.h>

#include <memory>
#include <string>
#include <vector>

namespace prometheus {
class Registry;
}

namespace stoker::host {

using prometheus::Counter;
using prometheus::Gauge;
using prometheus::Histogram;
using prometheus::Labels;

/// A daemon's metrics. Thread-safe, as is what it returns, which lives as long as it does. Asking
/// again with the same name and labels gives the same metric. Ask at start-up, so that every
/// series is there at zero, and never put a user's text in a label.
class Metrics {
 public:
  Metrics();
  ~Metrics();

  Counter& counter(const std::string& name, const std::string& help, const Labels& labels = {});
  Gauge& gauge(const std::string& name, const std::string& help, const Labels& labels = {});
  /// For seconds, with buckets from 100 µs to 10 minutes.
  Histogram& histogram(const std::string& name, const std::string& help, const Labels& labels = {});

  /// In Prometheus's text format.
  std::string render() const;

 private:
  std::unique_ptr<prometheus::Registry> registry_;
};

}  // namespace stoker::host
