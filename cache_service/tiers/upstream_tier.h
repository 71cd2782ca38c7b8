#pragma once

#include "cache_service/tiers/tier.h"
#include "common/random.h"
#include "services/rpc/channel.h"

namespace stoker::cache {

/// A tier that is the `stoker-cache` of another host. It has two connections, so that lookups and
/// leases never queue behind large uploads.
class UpstreamTier final : public Tier {
 public:
  UpstreamTier(const rpc::ChannelOptions& options, TierMetrics metrics);

  std::size_t fetch_batch_size() const override { return kMaxBatch; }
  Result<std::vector<bool>> fetch(std::span<TierEntry> entries) override;
  Result<std::vector<bool>> store(std::span<const TierEntry> entries) override;

  /// The connection for lookups, which requests about leases share.
  rpc::Channel& channel() { return lookups_; }
  /// A random number, never zero, that this tier sends with its lookups. If a lookup arrives here
  /// with it, this cache has been configured as its own upstream.
  std::uint64_t origin() const { return origin_; }

 private:
  Status probe() override;

  const std::uint64_t origin_ = random_u64() | 1U;
  rpc::Channel lookups_;
  rpc::Channel uploads_;
};

}  // namespace stoker::cache
