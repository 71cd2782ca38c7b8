#pragma once

#include <atomic>
#include <functional>

#include "cache_service/leases/lease_requests.h"
#include "cache_service/requests/requests.h"
#include "common/thread_pool.h"

namespace stoker::cache {

/// Takes each request that needs the store from the event loop to a thread that may block, and
/// answers it there with `serve`. Lookups, puts and operators' commands each have threads of their
/// own, so that none waits behind another kind. Requests about leases go to `LeaseRequests`.
class RequestRouter {
 public:
  /// Registers the handlers with the daemon's server. All that the arguments refer to must outlive
  /// the router.
  RequestRouter(const host::Context& daemon, const RequestContext& context, LeaseRequests& leases);

  /// Runs `work` on the operators' threads, or drops it if their queue is full.
  void run_in_background(std::function<void()> work);
  /// Runs `work` on the writers' threads, once every put that is queued now has started.
  void run_behind_puts(std::function<void()> work);

 private:
  /// The threads for one kind of request, and a bounded queue in front of them.
  struct WorkQueue {
    explicit WorkQueue(std::size_t thread_count) : threads(thread_count) {}

    /// Returns false, and drops `work`, if the queue is full.
    bool submit(std::function<void()> work);
    /// Queues the work for a call. Fails the call if the queue is full or `work` throws.
    template <class Method>
    void submit(const rpc::Call<Method>& call, std::function<void()> work);

    std::atomic<std::size_t> queued = 0;
    ThreadPool threads;
  };

  // These are the steps of a lookup, in order. `Method` is `CacheGet` or `CacheContains`.
  template <class Method>
  void accept_lookup(const rpc::Call<Method>& call);
  template <class Method>
  void read_through(const rpc::Call<Method>& call);
  template <class Method>
  void answer(const rpc::Call<Method>& call);

  // These are the steps of a put.
  void accept_put(const rpc::Call<schema::CachePut>& call);
  void store_and_answer(const rpc::Call<schema::CachePut>& call);

  /// Registers a method that only this host may call, and that needs nothing but `answer`.
  template <class Method>
  void route_local(rpc::Server& server, WorkQueue& queue);

  EventLoop& loop_;
  const RequestContext context_;
  LeaseRequests& leases_;
  WorkQueue readers_;
  WorkQueue writers_;
  WorkQueue operators_{2};
};

}  // namespace stoker::cache
