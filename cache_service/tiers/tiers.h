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

  static Result<std::unique_ptr<Tiers>> open(const host::Context& context, StoreKeeper& keeper,
                                             const Addresses& addresses);
  ~Tiers();

  bool empty() const { return levels_.empty(); }
  /// Null if there is none.
  Upstream* upstream() const { return upstream_; }

  /// Brings what they have of `wanted` into the store, then calls `done` from any thread.
  void fill(std::vector<Parcel> wanted, rpc::RequestId request, const std::function<void()>& done);
  /// Queues an entry that has just been stored.
  void pass_on(const std::string& address, bool replace);
  bool is_passing_upstream(const std::string& address) const;

  bool busy() const;
  void flush(Deadline deadline);

 private:
  struct Level {
    Level(std::unique_ptr<Tier> behind, StoreKeeper& keeper, const Clock& clock)
        : tier(std::move(behind)), reader(*tier, keeper, clock), writer(*tier, keeper) {}

    std::unique_ptr<Tier> tier;
    ReadThrough reader;
    WriteBehind writer;
  };

  void fill_from(std::list<Level>::iterator level, std::vector<Parcel> wanted,
                 rpc::RequestId request, const std::function<void()>& done);

  std::list<Level> levels_;
  Upstream* upstream_ = nullptr;
};

}  // namespace stoker::cache
