#pragma once

#include <list>

#include "cache_service/tiers/read_through.h"
#include "cache_service/tiers/upstream_tier.h"
#include "cache_service/tiers/write_behind.h"
#include "services/host/service.h"

namespace stoker::cache {

/// The caches behind this one: first the upstream cache, then the object store, each if it is
/// configured. Their errors never reach a client; a lookup that they cannot answer is a miss.
/// Thread-safe.
class Tiers {
 public:
  /// The settings `cache.upstream` and `cache.object_store`. An empty one turns that tier off.
  struct Addresses {
    std::string upstream;
    std::string object_store;
  };

  /// Does not wait for any tier to answer. `store_manager` must outlive the result.
  static Result<std::unique_ptr<Tiers>> open(const host::Context& context,
                                             StoreManager& store_manager,
                                             const Addresses& addresses);
  ~Tiers();

  bool empty() const { return levels_.empty(); }
  /// The upstream cache, or null if none is configured.
  UpstreamTier* upstream() const { return upstream_; }

  /// Copies into the store whichever of `wanted` the tiers have, asking each tier for what the one
  /// before it lacked. Then calls `done`, on any thread, and possibly before returning.
  void read_through(std::vector<TierEntry> wanted, rpc::RequestId request,
                    const std::function<void()>& done);
  /// Queues an entry that has just been stored here, to be copied to every tier.
  void write_behind(const std::string& address, bool replace);
  /// Whether the entry is still on its way to the upstream cache.
  bool is_queued_for_upstream(const std::string& address) const;

  /// Whether entries are queued for a tier that is up.
  bool busy() const;
  /// Waits until `busy` is false, or until the deadline.
  void flush(Deadline deadline);

 private:
  struct Level {
    Level(std::unique_ptr<Tier> behind, StoreManager& store_manager, const Clock& clock)
        : tier(std::move(behind)),
          reader(*tier, store_manager, clock),
          writer(*tier, store_manager) {}

    std::unique_ptr<Tier> tier;
    ReadThrough reader;
    WriteBehind writer;
  };

  void read_through_from(std::list<Level>::iterator level, std::vector<TierEntry> wanted,
                         rpc::RequestId request, const std::function<void()>& done);

  std::list<Level> levels_;
  UpstreamTier* upstream_ = nullptr;
};

}  // namespace stoker::cache
