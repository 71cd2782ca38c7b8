#pragma once

#include <map>

#include "cache_service/leases/lease_table.h"
#include "cache_service/requests/requests.h"

namespace stoker::cache {

/// Serves `CacheLease`, `CacheRenew` and `CacheRelease`. A lease lets one client build a missing
/// value while the others that want it wait.
///
/// If this cache has an upstream, a client needs the upstream's lease too, so that one client in
/// the whole cluster builds. This class takes that lease on the client's behalf, and renews it
/// until the value has been written behind. While the upstream is down, or does not allow this
/// host's CURVE key to write, leases cover this host alone.
///
/// Only the event loop's thread may use it.
class LeaseRequests {
 public:
  /// Registers the handlers with the daemon's server. `term` is how long a lease lasts unless it is
  /// renewed.
  LeaseRequests(const host::Context& daemon, const RequestContext& context, Duration term);

  void set_term(Duration term) { leases_.set_term(term); }
  /// Ends the lease on each key of a put that has been served, and answers its waiters with
  /// `outcome`.
  void finish(schema::CachePut::Request::Reader put, LeaseTable::Outcome outcome);

 private:
  using LeaseCall = rpc::Call<schema::CacheLease>;
  /// Identifies a lease that the upstream has granted, by the entry's address and the client's
  /// token.
  using UpstreamLease = std::pair<std::string, std::uint64_t>;
  struct Renewal {
    Duration period;
    Deadline next;
    /// True once the client has put the value. Should it then never reach the upstream, the waiters
    /// there are told to build it all at once, and not in turn.
    bool is_built = false;
  };

  void ask(const LeaseCall& call);
  void ask_upstream(const LeaseCall& call, UpstreamTier& upstream);
  void on_upstream_answer(const LeaseCall& call,
                          const Result<rpc::Reply<schema::CacheLease>>& answer);
  void ask_locally(const LeaseCall& call, Duration wait);
  void reply(const LeaseCall& call, LeaseTable::Outcome answer) const;
  /// Sends a renewal or a release without waiting for the answer. If it is lost, the lease expires.
  template <class Method>
  void tell_upstream(const UpstreamLease& lease, rpc::Request<Method> request = {});
  void release(const rpc::Call<schema::CacheRelease>& call);
  void renew_or_release_upstream();
  /// Must be called after anything that may have started a lease.
  void update_metrics_and_timer();

  EventLoop& loop_;
  const RequestContext context_;
  LeaseTable leases_;
  std::map<UpstreamLease, Renewal> upstream_leases_;
  bool ticking_ = false;
};

}  // namespace stoker::cache
