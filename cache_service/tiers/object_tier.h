#pragma once

#include "cache_service/tiers/tier.h"
#include "services/object_store/object_store.h"

namespace stoker::cache {

/// A tier in an S3 bucket, with one object for each entry; docs/formats.md gives the layout. Stoker
/// never evicts from it, and removes only objects that fail their digest. It does not keep a key's
/// fields.
class ObjectTier final : public Tier {
 public:
  /// Takes its credentials from the daemon's environment.
  ObjectTier(const s3::Url& prefix, TierMetrics metrics);

  std::size_t fetch_batch_size() const override { return 1; }
  Result<std::vector<bool>> fetch(std::span<TierEntry> entries) override;
  Result<std::vector<bool>> store(std::span<const TierEntry> entries) override;

 private:
  Status probe() override;
  s3::Url url_of(std::string_view address) const;

  const s3::Url root_;
  s3::ObjectStore store_;
};

}  // namespace stoker::cache
