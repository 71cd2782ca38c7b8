#include "checkpoint_stager/stager_metrics.h"

namespace stoker::checkpoint {
namespace {

host::Counter& saves(host::Metrics& metrics, const std::string& result) {
  return metrics.counter("stoker_stager_saves_total", "Ranks' saves, by how they ended.",
                         {{"result", result}});
}

host::Counter& replicas(host::Metrics& metrics, const std::string& result) {
  return metrics.counter("stoker_stager_replicas_total", "Ranks' saves copied to the peer.",
                         {{"result", result}});
}

host::Gauge& at_risk(host::Metrics& metrics, const std::string& loss) {
  return metrics.gauge("stoker_stager_at_risk_seconds",
                       "The most work that any job here would lose now, by what is lost.",
                       {{"loss", loss}});
}

host::Gauge& slot_bytes(host::Metrics& metrics, const std::string& locked) {
  return metrics.gauge("stoker_stager_slot_bytes", "Memory held in slots.", {{"locked", locked}});
}

}  // namespace

StagerMetrics::StagerMetrics(host::Metrics& metrics)
    : staged(metrics.counter("stoker_stager_staged_total", "Ranks' saves that were sealed.")),
      durable(saves(metrics, "durable")),
      skipped(saves(metrics, "skipped")),
      failed(saves(metrics, "failed")),
      written_bytes(
          metrics.counter("stoker_stager_written_bytes_total", "Bytes of slots written.")),
      shared_bytes(metrics.counter("stoker_stager_shared_bytes_total",
                                   "Bytes not written, since an earlier step had them.")),
      damaged_steps(
          metrics.counter("stoker_stager_damaged_steps_total",
                          "Steps found damaged by a save that would have shared their files.")),
      slots_made(metrics.counter("stoker_stager_slots_made_total", "Slots allocated.")),
      parts_lent(metrics.counter("stoker_stager_parts_lent_total",
                                 "Ranks' snapshots opened from memory by a restore.")),
      cleanup_errors(metrics.counter("stoker_stager_cleanup_errors_total",
                                     "Failures to remove old steps or leftover files.")),
      sent_bytes(
          metrics.counter("stoker_stager_replicated_bytes_total", "Bytes sent to the peer.")),
      replicas_sent(replicas(metrics, "sent")),
      replicas_failed(replicas(metrics, "failed")),
      replicas_rescued(metrics.counter("stoker_stager_replicas_rescued_total",
                                       "Replicas written to storage for a host that was lost.")),
      peer_down(
          metrics.gauge("stoker_stager_peer_down", "1 while a configured peer cannot be used.")),
      replica_bytes(metrics.gauge("stoker_stager_replica_bytes",
                                  "Memory in slots that hold other hosts' snapshots.")),
      outages(metrics.gauge("stoker_stager_storage_outages",
                            "Jobs whose steps wait in memory until storage can take them.")),
      trainers(metrics.gauge("stoker_stager_trainers", "Ranks that are saving steps.")),
      at_risk_from_trainer(at_risk(metrics, "trainer")),
      at_risk_from_node(at_risk(metrics, "node")),
      at_risk_from_cluster(at_risk(metrics, "cluster")),
      locked_bytes(slot_bytes(metrics, "true")),
      unlocked_bytes(slot_bytes(metrics, "false")),
      job_slot_bytes(metrics.job_series(
          "stoker_stager_job_slot_bytes",
          "A job's memory in slots, `held_for` a trainer, a restart or a peer.")),
      budget_bytes(metrics.gauge("stoker_stager_memory_budget_bytes", "The cap on all slots.")),
      orphaned_bytes(metrics.gauge("stoker_stager_orphaned_bytes",
                                   "Memory in slots that are kept for a job to restart.")),
      pending_writes(metrics.gauge("stoker_stager_pending_writes", "Slots queued for storage.")),
      last_staged_time(metrics.gauge("stoker_stager_last_staged_timestamp_seconds",
                                     "When the newest snapshot in memory was taken.")),
      last_durable_time(metrics.gauge("stoker_stager_last_durable_timestamp_seconds",
                                      "When the newest committed snapshot was taken.")),
      save_time(metrics.histogram("stoker_stager_save_seconds",
                                  "From a save's request for a slot to its sealing.")),
      slot_wait(metrics.histogram("stoker_stager_slot_wait_seconds",
                                  "How long a save waited for its slot.")),
      time_to_durable(metrics.histogram("stoker_stager_durable_seconds",
                                        "From the sealing of a save to its commit.")) {}

}  // namespace stoker::checkpoint
