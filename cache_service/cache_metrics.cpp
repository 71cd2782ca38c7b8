#include "cache_service/cache_metrics.h"

namespace stoker::cache {
namespace {

host::Counter& lookups(host::Metrics& metrics, const char* result) {
  return metrics.counter("stoker_cache_lookups_total", "Keys looked up.", {{"result", result}});
}

host::Counter& puts(host::Metrics& metrics, const char* result) {
  return metrics.counter("stoker_cache_puts_total",
                         "Values offered. Kept means that the key already had one.",
                         {{"result", result}});
}

}  // namespace

CacheMetrics::CacheMetrics(host::Metrics& metrics)
    : hits(lookups(metrics, "hit")),
      misses(lookups(metrics, "miss")),
      errors(lookups(metrics, "error")),
      stored(puts(metrics, "stored")),
      kept(puts(metrics, "kept")),
      refused(puts(metrics, "error")),
      read_bytes(metrics.counter("stoker_cache_read_bytes_total", "Bytes of the values hit.")),
      written_bytes(
          metrics.counter("stoker_cache_written_bytes_total", "Bytes of the values stored.")),
      saved_seconds(metrics.counter("stoker_cache_saved_seconds_total",
                                    "Build time of the values hit, as their writers gave it.")),
      evictions(metrics.counter("stoker_cache_evictions_total", "Entries removed to make room.")),
      corrupt_entries(metrics.counter("stoker_cache_corrupt_entries_total",
                                      "Entries removed because they failed their digest.")),
      rebuilds(metrics.counter("stoker_cache_store_rebuilds_total", "Damaged stores replaced.")),
      entries(metrics.gauge("stoker_cache_entries", "Entries in the store.")),
      stored_bytes(metrics.gauge("stoker_cache_stored_bytes",
                                 "Size of the entries after sharing and compression.")),
      disk_bytes(metrics.gauge("stoker_cache_disk_bytes", "Size of the store's files.")),
      cap_bytes(metrics.gauge("stoker_cache_size_cap_bytes", "The setting cache.size_cap.")),
      leases(metrics.gauge("stoker_cache_leases", "Keys being built under a lease.")),
      waiters(metrics.gauge("stoker_cache_lease_waiters", "Clients waiting for those keys.")) {}

}  // namespace stoker::cache
