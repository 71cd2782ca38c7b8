#pragma once

#include "cache_service/cache_metrics.h"
#include "cache_service/requests/miss_log.h"
#include "cache_service/store/store_manager.h"
#include "cache_service/tiers/tiers.h"
#include "services/contracts/cache/wire.h"
#include "services/rpc/call.h"

/// The requests that need the store. Each may block, so none runs on the event loop.
namespace stoker::cache {

struct RequestContext {
  StoreManager& store_manager;
  Tiers& tiers;
  MissLog& misses;
  CacheMetrics& metrics;
  const Clock& clock;
};

template <class Method>
using ReplyOrError = Result<typename rpc::Call<Method>::Reply>;

/// The valid keys that the store lacks, with the fields that they came with.
std::vector<TierEntry> find_absent(const RequestContext& context,
                                   capnp::List<schema::CacheKey>::Reader keys);

// What jobs ask.
ReplyOrError<schema::CacheGet> serve(const RequestContext& context,
                                     const rpc::Call<schema::CacheGet>& call);
ReplyOrError<schema::CacheContains> serve(const RequestContext& context,
                                          const rpc::Call<schema::CacheContains>& call);
ReplyOrError<schema::CachePut> serve(const RequestContext& context,
                                     const rpc::Call<schema::CachePut>& call);

// What operators ask.
ReplyOrError<schema::CacheStats> serve(const RequestContext& context,
                                       const rpc::Call<schema::CacheStats>& call);
ReplyOrError<schema::CacheList> serve(const RequestContext& context,
                                      const rpc::Call<schema::CacheList>& call);
ReplyOrError<schema::CacheSweep> serve(const RequestContext& context,
                                       const rpc::Call<schema::CacheSweep>& call);
ReplyOrError<schema::CacheSync> serve(const RequestContext& context,
                                      const rpc::Call<schema::CacheSync>& call);
ReplyOrError<schema::CacheExplain> serve(const RequestContext& context,
                                         const rpc::Call<schema::CacheExplain>& call);

}  // namespace stoker::cache
