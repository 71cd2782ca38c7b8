#pragma once

#include <map>

#include "cache_service/leases/lease_table.h"
#include "cache_service/requests/requests.h"

namespace stoker::cache {

/// Answers requests about leases. Behind an upstream cache, a builder needs that one's lease too,
/// which is held for it until its value has arrived there. While the upstream is away, or does not
/// let this key write, leases hold on this host alone. For the loop's thread only.
class LeaseDesk {
 public:
  LeaseDesk(const host::Context& context, const Backend& backend, Duration term);

  void set_term(Duration term) { leases_.set_term(term); }
  /// Ends the leases of keys that have been offered a value.
  void settle(schema::CachePut::Request::Reader put, Leases::Answer verdict);

 private:
  using Ask = rpc::Call<schema::CacheLease>;
  /// A lease that the upstream has granted, by its address and token.
  using Borrowed = std::pair<std::string, std::uint64_t>;
  struct Renewal {
    Duration period;
    Deadline next;
    bool is_built = false;
  };

  void ask(const Ask& call);
  void ask_upstream(const Ask& call, Upstream& upstream);
  void on_upstream_answer(const Ask& call, const Result<rpc::Reply<schema::CacheLease>>& answer);
  void ask_here(const Ask& call, Duration wait);
  void reply(const Ask& call, Leases::Answer answer) const;
  template <class Method>
  void tell_upstream(const Borrowed& lease, rpc::Request<Method> request = {});
  void release(const rpc::Call<schema::CacheRelease>& call);
  void tend_borrowed();
  void changed();

  EventLoop& loop_;
  const Backend backend_;
  Leases leases_;
  std::map<Borrowed, Renewal> borrowed_;
  bool ticking_ = false;
};

}  // namespace stoker::cache
