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
struct Parcel {
  std::string address;
  /// Encoded.
  std::string fields{};
  std::string value{};
  std::chrono::milliseconds cost{0};
  bool replace = false;
};

/// Puts a parcel in this cache's own store.
Status keep(StoreKeeper& keeper, const Parcel& parcel);

/// The metrics of one kind of tier.
struct TierMeters {
  TierMeters(host::Metrics& metrics, const std::string& tier);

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
  Tier(std::string name, TierMeters meters) : name_(std::move(name)), meters_(meters) {}
  virtual ~Tier() = default;

  /// How many keys are best fetched in one call.
  virtual std::size_t batch() const = 0;
  /// Gives each parcel its value and cost, and says which had one.
  virtual Result<std::vector<bool>> fetch(std::span<Parcel> parcels) = 0;
  /// Says which lost to another value that the tier already had. All are of one namespace.
  virtual Result<std::vector<bool>> store(std::span<const Parcel> parcels) = 0;

  /// While it is not, nothing but `check` may wait for it.
  bool is_up() const { return up_; }
  /// Asks it whether it is up.
  void check() { note(probe()); }
  /// After a call has failed: finds out whether the tier is down, or only refused that call.
  void suspect(const Error& error);
  /// Logs each change, of the kind of trouble too.
  void note(const Status& state);

  const TierMeters& meters() const { return meters_; }

 private:
  virtual Status probe() = 0;

  const std::string name_;
  const TierMeters meters_;
  std::atomic<bool> up_ = true;
  std::atomic<bool> has_refused_ = false;
  std::mutex mutex_;
  std::optional<Code> trouble_;
};

}  // namespace stoker::cache
