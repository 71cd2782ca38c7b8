#include "cache_service/tiers/tiers.h"

#include <algorithm>

#include "cache_service/tiers/object_tier.h"
#include "services/stack/connect.h"

namespace stoker::cache {

Result<std::unique_ptr<Tiers>> Tiers::open(const host::Context& context,
                                           StoreManager& store_manager,
                                           const Addresses& addresses) {
  // Both sets of metrics are registered even for a tier that is off, so that they are always
  // exported.
  const TierMetrics upstream_metrics(context.metrics, "upstream");
  const TierMetrics object_metrics(context.metrics, "object_store");
  auto tiers = std::make_unique<Tiers>();
  if (!addresses.upstream.empty()) {
    STOKER_ASSIGN(const auto options,
                  channel_options(context.stack, Daemon::kCache, addresses.upstream));
    auto upstream = std::make_unique<UpstreamTier>(options, upstream_metrics);
    tiers->upstream_ = upstream.get();
    tiers->levels_.emplace_back(std::move(upstream), store_manager, context.clock);
  }
  if (!addresses.object_store.empty()) {
    STOKER_ASSIGN(const s3::Url prefix, s3::Url::parse(addresses.object_store));
    tiers->levels_.emplace_back(std::make_unique<ObjectTier>(prefix, object_metrics), store_manager,
                                context.clock);
  }
  return tiers;
}

Tiers::~Tiers() {
  // Destroy the levels from the front, because a level's last fetches may still call the next
  // level.
  while (!levels_.empty()) {
    levels_.pop_front();
  }
}

void Tiers::read_through(std::vector<TierEntry> wanted, rpc::RequestId request,
                         const std::function<void()>& done) {
  read_through_from(levels_.begin(), std::move(wanted), request, done);
}

void Tiers::read_through_from(std::list<Level>::iterator level, std::vector<TierEntry> wanted,
                              rpc::RequestId request, const std::function<void()>& done) {
  if (level == levels_.end() || wanted.empty()) {
    done();
    return;
  }
  level->reader.fill(std::move(wanted), request,
                     [this, next = std::next(level), request, done](std::vector<TierEntry> rest) {
                       read_through_from(next, std::move(rest), request, done);
                     });
}

void Tiers::write_behind(const std::string& address, bool replace) {
  for (Level& level : levels_) {
    level.writer.add(address, replace);
  }
}

bool Tiers::is_queued_for_upstream(const std::string& address) const {
  return upstream_ != nullptr && levels_.front().writer.has(address);
}

bool Tiers::busy() const {
  return std::ranges::any_of(levels_, [](const Level& level) { return !level.writer.idle(); });
}

void Tiers::flush(Deadline deadline) {
  for (Level& level : levels_) {
    level.writer.flush(deadline);
  }
}

}  // namespace stoker::cache
