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
class Leases {
 public:
  enum class Answer : std::uint8_t { kGranted, kAgain, kDeclined };

  struct Asker {
    rpc::SessionId session{};
    std::uint64_t token = 0;
    /// Called exactly once. It must not call back into the table.
    std::function<void(Answer)> answer;
  };

  Leases(const Clock& clock, Duration term) : clock_(clock), term_(term) {}

  /// Grants the lease now, or within `wait` answers one way or another.
  void ask(const std::string& address, Asker asker, Duration wait);
  void renew(const std::string& address, std::uint64_t token);
  /// Gives up the lease or the wait for it.
  void release(const std::string& address, std::uint64_t token);
  /// Ends the lease and sends every waiter away with `answer`.
  void settle(const std::string& address, Answer answer);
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
    Asker asker;
    Instant until;
  };
  struct Held {
    rpc::SessionId session{};
    std::uint64_t token = 0;
    Instant until;
    std::deque<Waiter> waiters;
  };

  void grant(Held& lease, const Asker& asker) const;
  static void dismiss(Held& lease, const std::function<bool(const Waiter&)>& which);
  /// False if nobody waits, so that the lease should be forgotten.
  bool pass_on(Held& lease) const;

  const Clock& clock_;
  Duration term_;
  std::unordered_map<std::string, Held> leases_;
};

}  // namespace stoker::cache
