#pragma once

#include "cache_service/cache_metrics.h"
#include "cache_service/requests/miss_log.h"
#include "cache_service/store/store_manager.h"
#include "cache_service/tiers/tiers.h"
#include "services/contracts/cache/wire.h"
#include "services/rpc/call.h"

/// The requests that need the store. Each may block, so none runs on the event loop.
namespace stoker::cache {

struct Backend {
  StoreKeeper& keeper;
  Tiers& tiers;
  MissLog& misses;
  Meters& meters;
  const Clock& clock;
};

template <class Method>
using Answer = Result<typename rpc::Call<Method>::Reply>;

/// The valid keys that the store lacks, with the fields that they came with.
std::vector<Parcel> find_absent(const Backend& backend, capnp::List<schema::CacheKey>::Reader keys);

// What jobs ask.
Answer<schema::CacheGet> serve(const Backend& backend, const rpc::Call<schema::CacheGet>& call);
Answer<schema::CacheContains> serve(const Backend& backend,
                                    const rpc::Call<schema::CacheContains>& call);
Answer<schema::CachePut> serve(const Backend& backend, const rpc::Call<schema::CachePut>& call);

// What operators ask.
Answer<schema::CacheStats> serve(const Backend& backend, const rpc::Call<schema::CacheStats>& call);
Answer<schema::CacheList> serve(const Backend& backend, const rpc::Call<schema::CacheList>& call);
Answer<schema::CacheSweep> serve(const Backend& backend, const rpc::Call<schema::CacheSweep>& call);
Answer<schema::CacheSync> serve(const Backend& backend, const rpc::Call<schema::CacheSync>& call);
Answer<schema::CacheExplain> serve(const Backend& backend,
                                   const rpc::Call<schema::CacheExplain>& call);

}  // namespace stoker::cache
