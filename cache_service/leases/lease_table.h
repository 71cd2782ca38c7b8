#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <unordered_map>

#include "common/clock.h"
#include "services/rpc/call.h"

namespace stoker::cache {

/// Records which client is building each entry, and which clients wait for it. If a lease ends
/// without a value, it passes to the client that has waited longest. The table is in memory only,
/// so a crash leaves no stale lease behind. Not thread-safe.
class LeaseTable {
 public:
  enum class Outcome : std::uint8_t {
    /// The client holds the lease, and should build the value.
    kGranted,
    /// The value was stored or the wait is over. The client should look it up, and may ask again.
    kAgain,
    /// The value cannot be stored, so the client should build it without a lease.
    kDeclined,
  };

  struct Request {
    /// The client's connection. Its leases and waits end with it.
    rpc::SessionId session{};
    /// A random number, which the client sends with every request about this lease.
    std::uint64_t token = 0;
    /// Called once, when the request is decided. It must not call back into the table.
    std::function<void(Outcome)> answer;
  };

  /// `term` is how long a lease lasts unless it is renewed. `clock` must outlive the table.
  LeaseTable(const Clock& clock, Duration term) : clock_(clock), term_(term) {}

  /// Grants the lease at once if it is free or the token already holds it. Otherwise the request
  /// waits, and the first `expire` after `wait` answers it with `kAgain` if nothing else has.
  void ask(const std::string& address, Request request, Duration wait);
  /// Starts a new term, if `token` holds the lease.
  void renew(const std::string& address, std::uint64_t token);
  /// Gives up the token's lease, or its wait for the lease.
  void release(const std::string& address, std::uint64_t token);
  /// Ends the lease, whoever holds it, and gives every waiter `answer`.
  void finish(const std::string& address, Outcome answer);
  /// Releases all the leases and waits of a client that has disconnected.
  void end_session(rpc::SessionId session);
  /// Ends the leases that were not renewed in time, and the waits that are over. Call it regularly.
  void expire();

  bool is_held(const std::string& address) const { return leases_.contains(address); }
  bool is_held_by(const std::string& address, std::uint64_t token) const;

  void set_term(Duration term) { term_ = term; }
  Duration term() const { return term_; }
  /// The number of leases, and of requests that wait for them.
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
  /// Returns false if nobody waits, in which case the caller should erase the lease.
  bool grant_to_next_waiter(ActiveLease& lease) const;

  const Clock& clock_;
  Duration term_;
  std::unordered_map<std::string, ActiveLease> leases_;
};

}  // namespace stoker::cache
