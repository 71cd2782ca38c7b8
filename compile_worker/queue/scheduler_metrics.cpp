#include "compile_worker/queue/scheduler_metrics.h"

namespace stoker::compile {

SchedulerMetrics::SchedulerMetrics(host::Metrics& metrics)
    : enqueued(metrics.counter("stoker_compile_jobs_enqueued_total", "Builds put in the queue.")),
      dequeued(metrics.counter("stoker_compile_jobs_dequeued_total",
                               "Builds that left the queue, started or cancelled.")),
      merged(metrics.counter("stoker_compile_requests_merged_total",
                             "Requests that joined an equal build.")),
      refused(metrics.counter("stoker_compile_requests_refused_total",
                              "Requests that found the queue full.")),
      cancelled(metrics.counter("stoker_compile_jobs_cancelled_total",
                                "Builds that everyone stopped waiting for.")),
      failed(metrics.counter("stoker_compile_jobs_failed_total",
                             "Builds that ended in a compile error or at a limit.")),
      returned(metrics.counter("stoker_compile_jobs_returned_total",
                               "Builds that the pool tried, and left for the client to build.")),
      builds(metrics.counter("stoker_compile_builds_total", "Builds that ran a compiler.")),
      retries(metrics.counter(
          "stoker_compile_retries_total",
          "Builds queued again because their worker died, or failed them on another host.")),
      depth(metrics.gauge("stoker_compile_queue_depth", "Builds waiting for a worker.")),
      greatest_depth(metrics.gauge("stoker_compile_queue_depth_max",
                                   "The most builds that have been in the queue at once.")),
      busy_workers(metrics.gauge("stoker_compile_workers", "Workers, each with a build.")),
      worker_limit(metrics.gauge("stoker_compile_workers_limit", "The most workers allowed.")),
      wait_seconds(metrics.histogram("stoker_compile_queue_wait_seconds",
                                     "How long builds were in the queue.")) {}

}  // namespace stoker::compile
