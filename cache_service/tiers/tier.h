#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "cache_service/store/store_manager.h"
#include "services/host/metrics.h"

namespace stoker::cache {

/// An entry on its way to or from a tier.
struct TierEntry {
  std::string address;
  /// Encoded.
  std::string fields{};
  std::string value{};
  std::chrono::milliseconds cost{0};
  bool replace = false;

  /// The result borrows from this entry.
  PutItem as_put_item() const;
};

/// Puts a parcel in this cache's own store.
Status store_locally(StoreManager& store_manager, const TierEntry& entry);

/// The metrics of one kind of tier.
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

/// A larger, slower cache behind this one. Thread-safe. Its calls block, for a bounded time.
class Tier {
 public:
  Tier(std::string name, TierMetrics metrics) : name_(std::move(name)), metrics_(metrics) {}
  virtual ~Tier() = default;

  /// How many keys are best fetched in one call.
  virtual std::size_t fetch_batch_size() const = 0;
  /// Gives each parcel its value and cost, and says which had one.
  virtual Result<std::vector<bool>> fetch(std::span<TierEntry> entries) = 0;
  /// Says which lost to another value that the tier already had. All are of one namespace.
  virtual Result<std::vector<bool>> store(std::span<const TierEntry> entries) = 0;

  /// While it is not, nothing but `check_health` may wait for it.
  bool is_up() const { return up_; }
  /// Asks it whether it is up.
  void check_health() { set_health(probe()); }
  /// After a call has failed: finds out whether the tier is down, or only refused that call.
  void report_failure(const Error& error);
  /// Logs each change, of the kind of trouble too.
  void set_health(const Status& state);

  const TierMetrics& metrics() const { return metrics_; }

 private:
  virtual Status probe() = 0;

  const std::string name_;
  const TierMetrics metrics_;
  std::atomic<bool> up_ = true;
  std::atomic<bool> has_refused_ = false;
  std::mutex mutex_;
  std::optional<Code> last_error_;
};

}  // namespace stoker::cache
