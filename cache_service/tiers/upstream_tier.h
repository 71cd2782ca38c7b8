#pragma once

#include "cache_service/tiers/tier.h"
#include "common/random.h"
#include "services/rpc/channel.h"

namespace stoker::cache {

/// Another host's cache, as a tier.
class UpstreamTier final : public Tier {
 public:
  UpstreamTier(const rpc::ChannelOptions& options, TierMetrics metrics);

  std::size_t fetch_batch_size() const override { return kMaxBatch; }
  Result<std::vector<bool>> fetch(std::span<TierEntry> entries) override;
  Result<std::vector<bool>> store(std::span<const TierEntry> entries) override;

  /// For calls that must not queue behind uploads.
  rpc::Channel& channel() { return lookups_; }
  /// What its lookups carry, so that they can be recognised should they come back here.
  std::uint64_t origin() const { return origin_; }

 private:
  Status probe() override;

  const std::uint64_t origin_ = random_u64() | 1U;
  rpc::Channel lookups_;
  rpc::Channel uploads_;
};

}  // namespace stoker::cache
