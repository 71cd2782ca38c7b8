#pragma once

#include <mutex>
#include <optional>

#include "services/object_store/account.h"
#include "services/object_store/key_lookup.h"

namespace stoker::s3 {

/// Keeps an account's credentials current. Thread-safe, and not for use across a fork.
///
/// Keys that the variables or the profile hold are read at each call. Any others are fetched from
/// Amazon's tools, and fetched again when half their time has passed or the store has refused them.
class AccountSource {
 public:
  /// `variables` come from `account_variables`, or from another process's `hand_over`.
  explicit AccountSource(Environment variables);

  const Environment& variables() const { return variables_; }

  /// Returns the account to sign with now. The error is `Outage` if its keys have expired and could
  /// not be renewed. While its files cannot be read, as when they are being rewritten, it returns
  /// the last good one.
  Result<Account> current();
  /// Notes that the store has called these credentials expired.
  void note_expired(const Account& account);
  /// Returns the variables from which a stager makes a source of this process's account. If the
  /// keys are fetched, they include the present ones and all that it takes to fetch more. A stager
  /// may run the programs that they name, so it must never take them from another user or host.
  Result<Environment> hand_over();

 private:
  Result<Account> read_account();
  /// Fetches keys if that is due. It fails only if there have never been any.
  Status renew_if_due();
  /// These two need `mutex_` to be held.
  void keep(FetchedKeys keys);
  bool has_usable_keys() const;

  const Environment variables_;
  /// Held while a tool runs, so that threads do not all start one.
  std::mutex fetch_mutex_;
  std::mutex mutex_;
  std::optional<Account> last_read_;
  std::optional<FetchedKeys> keys_;
  WallTime renew_at_ = WallTime::min();
  bool is_refused_ = false;
  /// Why the last lookup failed, if it did.
  std::optional<Error> failure_;
  Duration pause_{};
  Deadline pause_ends_ = Deadline::after({});
};

}  // namespace stoker::s3
