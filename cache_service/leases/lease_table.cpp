#include "cache_service/leases/lease_table.h"

namespace stoker::cache {

void LeaseTable::ask(const std::string& address, Request request, Duration wait) {
  const auto [at, fresh] = leases_.try_emplace(address);
  ActiveLease& lease = at->second;
  if (fresh || lease.token == request.token) {
    grant(lease, request);
  } else if (wait <= Duration::zero()) {
    request.answer(Outcome::kAgain);
  } else {
    lease.waiters.push_back({std::move(request), clock_.now() + wait});
  }
}

void LeaseTable::renew(const std::string& address, std::uint64_t token) {
  if (const auto at = leases_.find(address); at != leases_.end() && at->second.token == token) {
    at->second.until = clock_.now() + term_;
  }
}

void LeaseTable::release(const std::string& address, std::uint64_t token) {
  const auto at = leases_.find(address);
  if (at == leases_.end()) {
    return;
  }
  dismiss_waiters(at->second, [&](const Waiter& waiter) { return waiter.request.token == token; });
  if (at->second.token == token && !grant_to_next_waiter(at->second)) {
    leases_.erase(at);
  }
}

void LeaseTable::finish(const std::string& address, Outcome answer) {
  if (const auto lease = leases_.extract(address)) {
    for (const Waiter& waiter : lease.mapped().waiters) {
      waiter.request.answer(answer);
    }
  }
}

void LeaseTable::end_session(rpc::SessionId session) {
  for (auto at = leases_.begin(); at != leases_.end();) {
    ActiveLease& lease = at->second;
    dismiss_waiters(lease, [&](const Waiter& waiter) { return waiter.request.session == session; });
    at = lease.session == session && !grant_to_next_waiter(lease) ? leases_.erase(at)
                                                                  : std::next(at);
  }
}

void LeaseTable::expire() {
  const Instant now = clock_.now();
  for (auto at = leases_.begin(); at != leases_.end();) {
    ActiveLease& lease = at->second;
    if (lease.until <= now && !grant_to_next_waiter(lease)) {
      at = leases_.erase(at);
    } else {
      dismiss_waiters(lease, [&](const Waiter& waiter) { return waiter.until <= now; });
      ++at;
    }
  }
}

bool LeaseTable::is_held_by(const std::string& address, std::uint64_t token) const {
  const auto at = leases_.find(address);
  return at != leases_.end() && at->second.token == token;
}

std::size_t LeaseTable::waiting() const {
  std::size_t count = 0;
  for (const auto& [address, lease] : leases_) {
    count += lease.waiters.size();
  }
  return count;
}

void LeaseTable::grant(ActiveLease& lease, const Request& request) const {
  lease.session = request.session;
  lease.token = request.token;
  lease.until = clock_.now() + term_;
  request.answer(Outcome::kGranted);
}

void LeaseTable::dismiss_waiters(ActiveLease& lease,
                                 const std::function<bool(const Waiter&)>& which) {
  for (auto at = lease.waiters.begin(); at != lease.waiters.end();) {
    if (which(*at)) {
      at->request.answer(Outcome::kAgain);
      at = lease.waiters.erase(at);
    } else {
      ++at;
    }
  }
}

bool LeaseTable::grant_to_next_waiter(ActiveLease& lease) const {
  if (lease.waiters.empty()) {
    return false;
  }
  grant(lease, lease.waiters.front().request);
  lease.waiters.pop_front();
  return true;
}

}  // namespace stoker::cache
