#pragma once

#include <map>

#include "cache_service/leases/lease_table.h"
#include "cache_service/requests/requests.h"

namespace stoker::cache {

/// Answers requests about leases. Behind an upstream cache, a builder needs that one's lease too,
/// which is held for it until its value has arrived there. While the upstream is away, or does not
/// let this key write, leases hold on this host alone. For the loop's thread only.
class LeaseRequests {
 public:
  LeaseRequests(const host::Context& daemon, const RequestContext& request_context, Duration term);

  void set_term(Duration term) { leases_.set_term(term); }
  /// Ends the leases of keys that have been offered a value.
  void finish(schema::CachePut::Request::Reader put, LeaseTable::Outcome outcome);

 private:
  using LeaseCall = rpc::Call<schema::CacheLease>;
  /// A lease that the upstream has granted, by its address and token.
  using UpstreamLease = std::pair<std::string, std::uint64_t>;
  struct Renewal {
    Duration period;
    Deadline next;
    bool is_built = false;
  };

  void ask(const LeaseCall& call);
  void ask_upstream(const LeaseCall& call, UpstreamTier& upstream);
  void on_upstream_answer(const LeaseCall& call,
                          const Result<rpc::Reply<schema::CacheLease>>& answer);
  void ask_locally(const LeaseCall& call, Duration wait);
  void reply(const LeaseCall& call, LeaseTable::Outcome answer) const;
  template <class Method>
  void tell_upstream(const UpstreamLease& lease, rpc::Request<Method> request = {});
  void release(const rpc::Call<schema::CacheRelease>& call);
  void renew_or_release_upstream();
  void update_metrics_and_timer();

  EventLoop& loop_;
  const RequestContext context_;
  LeaseTable leases_;
  std::map<UpstreamLease, Renewal> upstream_leases_;
  bool ticking_ = false;
};

}  // namespace stoker::cache
