#include "cache_service/leases/lease_table.h"

namespace stoker::cache {

void Leases::ask(const std::string& address, Asker asker, Duration wait) {
  const auto [at, fresh] = leases_.try_emplace(address);
  Held& lease = at->second;
  if (fresh || lease.token == asker.token) {
    grant(lease, asker);
  } else if (wait <= Duration::zero()) {
    asker.answer(Answer::kAgain);
  } else {
    lease.waiters.push_back({std::move(asker), clock_.now() + wait});
  }
}

void Leases::renew(const std::string& address, std::uint64_t token) {
  if (const auto at = leases_.find(address); at != leases_.end() && at->second.token == token) {
    at->second.until = clock_.now() + term_;
  }
}

void Leases::release(const std::string& address, std::uint64_t token) {
  const auto at = leases_.find(address);
  if (at == leases_.end()) {
    return;
  }
  dismiss(at->second, [&](const Waiter& waiter) { return waiter.asker.token == token; });
  if (at->second.token == token && !pass_on(at->second)) {
    leases_.erase(at);
  }
}

void Leases::settle(const std::string& address, Answer answer) {
  if (const auto lease = leases_.extract(address)) {
    for (const Waiter& waiter : lease.mapped().waiters) {
      waiter.asker.answer(answer);
    }
  }
}

void Leases::end_session(rpc::SessionId session) {
  for (auto at = leases_.begin(); at != leases_.end();) {
    Held& lease = at->second;
    dismiss(lease, [&](const Waiter& waiter) { return waiter.asker.session == session; });
    at = lease.session == session && !pass_on(lease) ? leases_.erase(at) : std::next(at);
  }
}

void Leases::expire() {
  const Instant now = clock_.now();
  for (auto at = leases_.begin(); at != leases_.end();) {
    Held& lease = at->second;
    if (lease.until <= now && !pass_on(lease)) {
      at = leases_.erase(at);
    } else {
      dismiss(lease, [&](const Waiter& waiter) { return waiter.until <= now; });
      ++at;
    }
  }
}

bool Leases::is_held_by(const std::string& address, std::uint64_t token) const {
  const auto at = leases_.find(address);
  return at != leases_.end() && at->second.token == token;
}

std::size_t Leases::waiting() const {
  std::size_t count = 0;
  for (const auto& [address, lease] : leases_) {
    count += lease.waiters.size();
  }
  return count;
}

void Leases::grant(Held& lease, const Asker& asker) const {
  lease.session = asker.session;
  lease.token = asker.token;
  lease.until = clock_.now() + term_;
  asker.answer(Answer::kGranted);
}

void Leases::dismiss(Held& lease, const std::function<bool(const Waiter&)>& which) {
  for (auto at = lease.waiters.begin(); at != lease.waiters.end();) {
    if (which(*at)) {
      at->asker.answer(Answer::kAgain);
      at = lease.waiters.erase(at);
    } else {
      ++at;
    }
  }
}

bool Leases::pass_on(Held& lease) const {
  if (lease.waiters.empty()) {
    return false;
  }
  grant(lease, lease.waiters.front().asker);
  lease.waiters.pop_front();
  return true;
}

}  // namespace stoker::cache
