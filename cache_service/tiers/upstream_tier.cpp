#include "cache_service/tiers/upstream_tier.h"

#include <numeric>

#include "services/contracts/cache/wire.h"

namespace stoker::cache {
namespace {

constexpr Duration kLookupTime = 10s;
constexpr Duration kUploadTime = 2min;
constexpr Duration kProbeTime = 2s;

Error malformed_reply() { return fail(Code::kInternal, "it sent a malformed reply"); }

}  // namespace

UpstreamTier::UpstreamTier(const rpc::ChannelOptions& options, TierMetrics metrics)
    : Tier("the upstream cache", metrics),
      lookups_(options),
      uploads_(with_silence_limit(options, kUploadTime)) {}

Result<std::vector<bool>> UpstreamTier::fetch(std::span<TierEntry> entries) {
  std::vector<bool> present(entries.size());
  std::vector<std::size_t> wanted(entries.size());
  std::iota(wanted.begin(), wanted.end(), 0);
  while (!wanted.empty()) {
    rpc::Request<schema::CacheGet> request;
    request->setRoom(kMaxRemoteValue.count);
    request->setOrigin(origin_);
    auto keys = request->initKeys(static_cast<unsigned>(wanted.size()));
    for (unsigned i = 0; i < keys.size(); ++i) {
      write_key(key_at(entries[wanted[i]].address), keys[i]);
    }
    STOKER_ASSIGN(const auto reply,
                  lookups_.call<schema::CacheGet>(request, Deadline::after(kLookupTime)));
    const auto answers = reply->getFound();
    if (answers.size() != wanted.size()) {
      return malformed_reply();
    }
    // Values that did not fit beside the others are asked for again. The first key had the whole
    // reply to itself, so it is never repeated, and the loop always ends.
    std::vector<std::size_t> crowded_out;
    for (unsigned i = 0; i < answers.size(); ++i) {
      if (answers[i].isError()) {
        return Error{Code::kStorageError, answers[i].getError()};
      }
      if (answers[i].isValue() && answers[i].getValue().isBytes()) {
        entries[wanted[i]].value = rpc::view(answers[i].getValue().getBytes());
        entries[wanted[i]].cost = std::chrono::milliseconds(answers[i].getCostMillis());
        present[wanted[i]] = true;
      } else if (i > 0 && answers[i].isNeedsRoom() &&
                 answers[i].getNeedsRoom() <= kMaxRemoteValue.count) {
        crowded_out.push_back(wanted[i]);
      }
    }
    wanted = std::move(crowded_out);
  }
  return present;
}

Result<std::vector<bool>> UpstreamTier::store(std::span<const TierEntry> entries) {
  rpc::Request<schema::CachePut> request;
  auto items = request->initItems(static_cast<unsigned>(entries.size()));
  for (unsigned i = 0; i < items.size(); ++i) {
    write_put_item(entries[i].as_put_item(), items[i]);
    items[i].initValue().setBytes(rpc::data(entries[i].value));
  }
  STOKER_ASSIGN(const auto reply,
                uploads_.call<schema::CachePut>(request, Deadline::after(kUploadTime)));
  if (reply->getOutcomes().size() != entries.size()) {
    return malformed_reply();
  }
  std::vector<bool> lost;
  for (const auto outcome : reply->getOutcomes()) {
    lost.push_back(outcome == schema::CachePut::Outcome::LOST);
  }
  return lost;
}

Status UpstreamTier::probe() {
  rpc::Request<schema::CacheGet> request;
  request->setOrigin(origin_);
  STOKER_TRY(lookups_.call<schema::CacheGet>(request, Deadline::after(kProbeTime)));
  return {};
}

}  // namespace stoker::cache
