#pragma once

#include "cache_service/cache_metrics.h"
#include "cache_service/requests/miss_log.h"
#include "cache_service/store/store_manager.h"
#include "cache_service/tiers/tiers.h"
#include "services/contracts/cache/wire.h"
#include "services/rpc/call.h"

/// Serves the requests that need the store; services/schema/cache.capnp describes each. These
/// functions may block on the disk, so `RequestRouter` calls them on its threads, never on the
/// event loop. They are thread-safe.
namespace stoker::cache {

/// The parts of the daemon that requests use. It owns none of them.
struct RequestContext {
  StoreManager& store_manager;
  Tiers& tiers;
  MissLog& misses;
  CacheMetrics& metrics;
  const Clock& clock;
};

template <class Method>
using ReplyOrError = Result<typename rpc::Call<Method>::Reply>;

/// Returns the keys that the store lacks, with their fields, for the tiers to look for. If the
/// request is invalid or the store is not open it returns none, and leaves `serve` to report that.
std::vector<TierEntry> find_absent(const RequestContext& context,
                                   capnp::List<schema::CacheKey>::Reader keys);

// Clients send these, and client_requests.cpp serves them. They look only at this host's store.
ReplyOrError<schema::CacheGet> serve(const RequestContext& context,
                                     const rpc::Call<schema::CacheGet>& call);
ReplyOrError<schema::CacheContains> serve(const RequestContext& context,
                                          const rpc::Call<schema::CacheContains>& call);
ReplyOrError<schema::CachePut> serve(const RequestContext& context,
                                     const rpc::Call<schema::CachePut>& call);

// `stoker cache` sends these, and operator_requests.cpp serves them.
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
