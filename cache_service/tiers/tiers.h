#pragma once

#include <list>

#include "cache_service/tiers/read_through.h"
#include "cache_service/tiers/upstream_tier.h"
#include "cache_service/tiers/write_behind.h"
#include "services/host/service.h"

namespace stoker::cache {

/// The caches behind this one, nearest first. No trouble of theirs is ever a client's: a lookup
/// that they cannot answer is a miss. Thread-safe.
class Tiers {
 public:
  /// Either may be empty.
  struct Addresses {
    std::string upstream;
    std::string object_store;
  };

  static Result<std::unique_ptr<Tiers>> open(const host::Context& context,
                                             StoreManager& store_manager,
                                             const Addresses& addresses);
  ~Tiers();

  bool empty() const { return levels_.empty(); }
  /// Null if there is none.
  UpstreamTier* upstream() const { return upstream_; }

  /// Brings what they have of `wanted` into the store, then calls `done` from any thread.
  void read_through(std::vector<TierEntry> wanted, rpc::RequestId request,
                    const std::function<void()>& done);
  /// Queues an entry that has just been stored.
  void write_behind(const std::string& address, bool replace);
  bool is_queued_for_upstream(const std::string& address) const;

  bool busy() const;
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
