#pragma once

#include "services/host/metrics.h"

namespace stoker::cache {

/// The cache's metrics. The constructor gives the name and meaning of each. They belong to the
/// registry, which must outlive this struct. Thread-safe.
struct CacheMetrics {
  explicit CacheMetrics(host::Metrics& metrics);

  host::Counter& hits;
  host::Counter& misses;
  host::Counter& errors;
  host::Counter& stored;
  host::Counter& kept;
  host::Counter& refused;
  host::Counter& read_bytes;
  host::Counter& written_bytes;
  host::Counter& saved_seconds;
  host::Counter& evictions;
  host::Counter& corrupt_entries;
  host::Counter& rebuilds;
  host::Gauge& entries;
  host::Gauge& stored_bytes;
  host::Gauge& disk_bytes;
  host::Gauge& cap_bytes;
  host::Gauge& leases;
  host::Gauge& waiters;
};

}  // namespace stoker::cache
