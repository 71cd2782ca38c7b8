#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "cache_service/tiers/tier.h"
#include "common/thread_pool.h"
#include "services/rpc/call.h"

namespace stoker::cache {

/// Copies entries that this host lacks from one tier into the store, on threads of its own. If
/// several lookups want a key at the same time, it is fetched once. Thread-safe.
class ReadThrough {
 public:
  /// Receives the entries that could not be brought in. It may be called on any thread.
  using Done = std::function<void(std::vector<TierEntry>)>;

  /// All three arguments must outlive this object.
  ReadThrough(Tier& tier, StoreManager& store_manager, const Clock& clock);
  ~ReadThrough();

  /// Starts to fetch `wanted`, and calls `done` when each has been stored, has missed or has
  /// failed. If the tier is down or lagging, it fetches nothing and calls `done` at once. `request`
  /// is for traces.
  void fill(std::vector<TierEntry> wanted, rpc::RequestId request, Done done);

 private:
  struct Caller;
  /// A key that is being fetched, and each call that waits for it, with the key's index in that
  /// call.
  struct PendingFetch {
    Instant since;
    std::vector<std::pair<std::shared_ptr<Caller>, std::size_t>> callers{};
  };

  /// Whether the tier is so far behind that a client would time out waiting. Needs `mutex_`.
  bool is_lagging() const;
  void fetch(std::vector<TierEntry> entries, rpc::RequestId request);

  Tier& tier_;
  StoreManager& store_manager_;
  const Clock& clock_;
  std::atomic<bool> closing_ = false;
  std::mutex mutex_;
  std::map<std::string, PendingFetch> pending_;
  ThreadPool fetchers_{16};
};

}  // namespace stoker::cache
