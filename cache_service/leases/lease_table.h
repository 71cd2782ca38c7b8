#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <unordered_map>

#include "common/clock.h"
#include "services/rpc/call.h"

namespace stoker::cache {

/// Who is building which key, and who waits. A lease that ends without a value passes to the
/// longest waiter. Nothing here is stored, so nothing is ever left to clean up. Not thread-safe.
class LeaseTable {
 public:
  enum class Outcome : std::uint8_t { kGranted, kAgain, kDeclined };

  struct Request {
    rpc::SessionId session{};
    std::uint64_t token = 0;
    /// Called exactly once. It must not call back into the table.
    std::function<void(Outcome)> answer;
  };

  LeaseTable(const Clock& clock, Duration term) : clock_(clock), term_(term) {}

  /// Grants the lease now, or within `wait` answers one way or another.
  void ask(const std::string& address, Request request, Duration wait);
  void renew(const std::string& address, std::uint64_t token);
  /// Gives up the lease or the wait for it.
  void release(const std::string& address, std::uint64_t token);
  /// Ends the lease and sends every waiter away with `answer`.
  void finish(const std::string& address, Outcome answer);
  void end_session(rpc::SessionId session);
  /// Ends the leases that were not renewed within the term, and the waits that are over.
  void expire();

  bool is_held(const std::string& address) const { return leases_.contains(address); }
  bool is_held_by(const std::string& address, std::uint64_t token) const;

  void set_term(Duration term) { term_ = term; }
  Duration term() const { return term_; }
  std::size_t held() const { return leases_.size(); }
  std::size_t waiting() const;

 private:
  struct Waiter {
    Request request;
    Instant until;
  };
  struct ActiveLease {
    rpc::SessionId session{};
    std::uint64_t token = 0;
    Instant until;
    std::deque<Waiter> waiters;
  };

  void grant(ActiveLease& lease, const Request& request) const;
  static void dismiss_waiters(ActiveLease& lease, const std::function<bool(const Waiter&)>& which);
  /// False if nobody waits, so that the lease should be forgotten.
  bool grant_to_next_waiter(ActiveLease& lease) const;

  const Clock& clock_;
  Duration term_;
  std::unordered_map<std::string, ActiveLease> leases_;
};

}  // namespace stoker::cache
