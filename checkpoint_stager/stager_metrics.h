#pragma once

#include "services/host/metrics.h"

namespace stoker::checkpoint {

/// The stager's metrics, whose names and meanings are in stager_metrics.cpp. Each rank's part
/// counts as one save. Any thread may update them.
struct StagerMetrics {
  explicit StagerMetrics(host::Metrics& metrics);

  host::Counter& staged;
  host::Counter& durable;
  host::Counter& skipped;
  host::Counter& failed;
  host::Counter& written_bytes;
  host::Counter& shared_bytes;
  host::Counter& damaged_steps;
  host::Counter& slots_made;
  host::Counter& parts_lent;
  host::Counter& cleanup_errors;
  host::Counter& sent_bytes;
  host::Counter& replicas_sent;
  host::Counter& replicas_failed;
  host::Counter& replicas_rescued;
  host::Gauge& peer_down;
  host::Gauge& replica_bytes;
  host::Gauge& outages;
  host::Gauge& trainers;
  host::Gauge& at_risk_from_trainer;
  host::Gauge& at_risk_from_node;
  host::Gauge& at_risk_from_cluster;
  host::Gauge& locked_bytes;
  host::Gauge& unlocked_bytes;
  host::JobSeries& job_slot_bytes;
  host::Gauge& budget_bytes;
  host::Gauge& orphaned_bytes;
  host::Gauge& pending_writes;
  host::Gauge& last_staged_time;
  host::Gauge& last_durable_time;
  host::Histogram& save_time;
  host::Histogram& slot_wait;
  host::Histogram& time_to_durable;
};

}  // namespace stoker::checkpoint
