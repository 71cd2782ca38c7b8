#pragma once

#include "services/host/metrics.h"

namespace stoker::compile {

/// The metrics of the pool's queue and workers. The constructor gives the name and meaning of each.
/// They belong to the registry, which must outlive this struct. Thread-safe.
struct SchedulerMetrics {
  explicit SchedulerMetrics(host::Metrics& metrics);

  host::Counter& enqueued;
  host::Counter& dequeued;
  host::Counter& merged;
  host::Counter& refused;
  host::Counter& cancelled;
  host::Counter& failed;
  host::Counter& returned;
  host::Counter& builds;
  host::Counter& retries;
  host::Gauge& depth;
  host::Gauge& greatest_depth;
  host::Gauge& busy_workers;
  host::Gauge& worker_limit;
  host::Histogram& wait_seconds;
};

}  // namespace stoker::compile
