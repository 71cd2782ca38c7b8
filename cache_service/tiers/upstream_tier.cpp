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

Upstream::Upstream(const rpc::ChannelOptions& options, TierMeters meters)
    : Tier("the upstream cache", meters),
      lookups_(options),
      uploads_(with_silence_limit(options, kUploadTime)) {}

Result<std::vector<bool>> Upstream::fetch(std::span<Parcel> parcels) {
  std::vector<bool> present(parcels.size());
  std::vector<std::size_t> wanted(parcels.size());
  std::iota(wanted.begin(), wanted.end(), 0);
  while (!wanted.empty()) {
    rpc::Request<schema::CacheGet> request;
    request->setRoom(kMaxRemoteValue.count);
    request->setOrigin(origin_);
    auto keys = request->initKeys(static_cast<unsigned>(wanted.size()));
    for (unsigned i = 0; i < keys.size(); ++i) {
      write_key(key_at(parcels[wanted[i]].address), keys[i]);
    }
    STOKER_ASSIGN(const auto reply,
                  lookups_.call<schema::CacheGet>(request, Deadline::after(kLookupTime)));
    const auto answers = reply->getFound();
    if (answers.size() != wanted.size()) {
      return malformed_reply();
    }
    std::vector<std::size_t> crowded_out;
    for (unsigned i = 0; i < answers.size(); ++i) {
      if (answers[i].isError()) {
        return Error{Code::kStorageError, answers[i].getError()};
      }
      if (answers[i].isValue() && answers[i].getValue().isBytes()) {
        parcels[wanted[i]].value = rpc::view(answers[i].getValue().getBytes());
        parcels[wanted[i]].cost = std::chrono::milliseconds(answers[i].getCostMillis());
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

Result<std::vector<bool>> Upstream::store(std::span<const Parcel> parcels) {
  rpc::Request<schema::CachePut> request;
  auto items = request->initItems(static_cast<unsigned>(parcels.size()));
  for (unsigned i = 0; i < items.size(); ++i) {
    KeyView key = key_at(parcels[i].address);
    key.fields = parcels[i].fields;
    write_key(key, items[i].initKey());
    items[i].initValue().setBytes(rpc::data(parcels[i].value));
    items[i].setReplace(parcels[i].replace);
    items[i].setCostMillis(static_cast<std::uint64_t>(parcels[i].cost.count()));
  }
  STOKER_ASSIGN(const auto reply,
                uploads_.call<schema::CachePut>(request, Deadline::after(kUploadTime)));
  if (reply->getOutcomes().size() != parcels.size()) {
    return malformed_reply();
  }
  std::vector<bool> lost;
  for (const auto outcome : reply->getOutcomes()) {
    lost.push_back(outcome == schema::CachePut::Outcome::LOST);
  }
  return lost;
}

Status Upstream::probe() {
  rpc::Request<schema::CacheGet> request;
  request->setOrigin(origin_);
  STOKER_TRY(lookups_.call<schema::CacheGet>(request, Deadline::after(kProbeTime)));
  return {};
}

}  // namespace stoker::cache
