#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "cache_service/tiers/tier.h"
#include "common/thread_pool.h"
#include "services/rpc/call.h"

namespace stoker::cache {

/// Brings entries from one tier into the store. A key is fetched once however many want it.
/// Thread-safe.
class ReadThrough {
 public:
  /// Gets the parcels that were not found, from any thread.
  using Done = std::function<void(std::vector<TierEntry>)>;

  ReadThrough(Tier& tier, StoreManager& store_manager, const Clock& clock);
  ~ReadThrough();

  /// Calls `done` at once while the tier is down, or is slower than any client would wait for.
  void fill(std::vector<TierEntry> wanted, rpc::RequestId request, Done done);

 private:
  struct Caller;
  struct PendingFetch {
    Instant since;
    std::vector<std::pair<std::shared_ptr<Caller>, std::size_t>> callers{};
  };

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
