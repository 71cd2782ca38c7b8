#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "cache_service/store/store_manager.h"
#include "services/host/metrics.h"

namespace stoker::cache {

/// A copy of an entry on its way to or from a tier. One that is yet to be fetched has no value.
struct TierEntry {
  std::string address;
  /// The key's fields, as `encode_fields` gives them.
  std::string fields{};
  std::string value{};
  std::chrono::milliseconds cost{0};
  bool replace = false;

  /// The result borrows from this entry.
  PutItem as_put_item() const;
};

/// Puts the entry in this host's own store.
Status store_locally(StoreManager& store_manager, const TierEntry& entry);

/// The metrics of one tier, labelled with its name. They belong to the registry. Thread-safe.
struct TierMetrics {
  TierMetrics(host::Metrics& metrics, const std::string& tier);

  host::Gauge& down;
  host::Gauge& backlog;
  host::Counter& hits;
  host::Counter& misses;
  host::Counter& errors;
  host::Counter& sent;
  host::Counter& dropped;
};

/// A larger, slower cache behind this one: another host's, or an object store. This base class
/// tracks whether the tier is up. Thread-safe. Calls block, but each has a timeout.
class Tier {
 public:
  /// `name` is what the log calls the tier.
  Tier(std::string name, TierMetrics metrics) : name_(std::move(name)), metrics_(metrics) {}
  virtual ~Tier() = default;

  /// How many entries to pass to one call of `fetch`.
  virtual std::size_t fetch_batch_size() const = 0;
  /// Looks up each entry's address, and fills in its value and cost. Returns whether each was
  /// found.
  virtual Result<std::vector<bool>> fetch(std::span<TierEntry> entries) = 0;
  /// Stores entries, which must all be in one namespace. Returns for each whether it lost, meaning
  /// that the tier already had a value for the key and kept that.
  virtual Result<std::vector<bool>> store(std::span<const TierEntry> entries) = 0;

  /// While the tier is down, only `check_health` should call it, so that no client waits for it.
  bool is_up() const { return up_; }
  /// Probes the tier, and records whether it answered.
  void check_health() { set_health(probe()); }
  /// Reports that a call failed. A timeout or a lost connection marks the tier as down. After
  /// another error a probe decides, since the tier may have refused only that call.
  void report_failure(const Error& error);
  /// Marks the tier as up or down. It logs each change, including a change in the error's code.
  void set_health(const Status& state);

  const TierMetrics& metrics() const { return metrics_; }

 private:
  /// Makes a cheap request that succeeds if the tier can be used.
  virtual Status probe() = 0;

  const std::string name_;
  const TierMetrics metrics_;
  std::atomic<bool> up_ = true;
  std::atomic<bool> has_refused_ = false;
  std::mutex mutex_;
  std::optional<Code> last_error_;
};

}  // namespace stoker::cache
