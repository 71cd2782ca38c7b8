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
  using Done = std::function<void(std::vector<Parcel>)>;

  ReadThrough(Tier& tier, StoreKeeper& keeper, const Clock& clock);
  ~ReadThrough();

  /// Calls `done` at once while the tier is down, or is slower than any client would wait for.
  void fill(std::vector<Parcel> wanted, rpc::RequestId request, Done done);

 private:
  struct Asker;
  struct Flight {
    Instant since;
    std::vector<std::pair<std::shared_ptr<Asker>, std::size_t>> askers{};
  };

  bool is_lagging() const;
  void fetch(std::vector<Parcel> parcels, rpc::RequestId request);

  Tier& tier_;
  StoreKeeper& keeper_;
  const Clock& clock_;
  std::atomic<bool> closing_ = false;
  std::mutex mutex_;
  std::map<std::string, Flight> flights_;
  ThreadPool fetchers_{16};
};

}  // namespace stoker::cache
