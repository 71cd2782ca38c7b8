#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stoker/result.h"
#include "stoker/stack.h"

namespace stoker::cache {

inline constexpr std::size_t kMaxKeySize = 1024;
inline constexpr std::size_t kMaxValueSize = std::size_t{1} << 30;

/// One thing that went into a key, such as a flag or a header's digest.
struct Field {
  std::string name;
  std::string value;
  bool operator==(const Field&) const = default;
};

/// Names an entry as `KIND/ID`. Only `name` identifies it. `fields` are optional: given to both
/// lookups and puts, they let `stoker cache explain` say how a miss differed from the nearest
/// entry of the same kind.
struct Key {
  std::string name;
  std::vector<Field> fields = {};

  /// Makes a key whose name is `KIND/<digest of the fields, in order>`.
  static Key from_fields(std::string_view kind, std::vector<Field> fields);
};

enum class Outcome : std::uint8_t {
  kHit,
  kMiss,
  kError,    ///< The cache is unreachable or refused, or is being left alone after trouble.
  kTimeout,  ///< The cache did not answer in time.
};

/// The answer for one key. After anything but a hit, build the value yourself.
struct Lookup {
  Outcome outcome = Outcome::kMiss;
  std::string value = {};             ///< On a hit; checked against its digest.
  std::chrono::milliseconds cost{0};  ///< On a hit; what its writer said it took to build.
  std::optional<Error> error = {};    ///< On an error or a timeout.

  [[nodiscard]] bool hit() const { return outcome == Outcome::kHit; }
};

enum class PutMode : std::uint8_t {
  kKeepFirst,  ///< An existing entry stays, and its value comes back.
  kReplace,    ///< For keys whose value changes over time.
};

/// A value to store. `value` is borrowed until the call that takes it returns.
struct Item {
  Key key;
  std::string_view value;
  PutMode mode = PutMode::kKeepFirst;
  std::chrono::milliseconds cost{0};
};

/// What became of a value that was put.
struct Stored {
  /// The value that the key already had, if that differs from the one offered. Use it instead of
  /// your own, so that every client runs the same code.
  std::optional<std::string> winner;
};

/// The sole right to build one key, while other clients wait for its value. It ends when the key is
/// put, when the lease is released or destroyed, and when this process dies or is stopped. If no
/// value was put, a waiter then takes over. A forked child's copy does nothing. A lease may outlive
/// its client.
class Lease {
 public:
  Lease();
  Lease(Lease&&) noexcept;
  Lease& operator=(Lease&&) noexcept;
  ~Lease();

  explicit operator bool() const { return held_ != nullptr; }
  void release();

 private:
  friend class Client;
  struct Held;
  std::unique_ptr<Held> held_;
};

/// What `get_or_lease` found. A miss has a lease unless the wait for another builder ran out.
struct Claim {
  Lookup lookup;
  Lease lease;
};

struct Options {
  /// The namespace. Empty means `STOKER_CACHE_NAMESPACE`, or `default`.
  std::string space = {};
  /// How long a call may take. Large values get longer, in proportion to their size.
  std::chrono::milliseconds timeout{2000};
};

/// This client's lookups by outcome, since it was opened.
struct Counters {
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;
  std::uint64_t errors = 0;
  std::uint64_t timeouts = 0;
};

/// A connection to `stoker-cache`. Thread-safe, cheap to copy, and usable after `fork`.
///
/// No call outlasts its deadline. After a timeout or a failed connection, every client of that
/// cache on this host, in any process, fails at once until a brief probe finds it answering.
/// A stored value survives a crash of the daemon; a power cut may lose the latest ones.
class Client {
 public:
  /// Makes a client. It does not wait for the daemon, so it fails only on bad options or
  /// configuration.
  static Result<Client> open(const Stack& stack = {}, Options options = {});

  Lookup get(const Key& key);
  /// Returns one answer for each key, in order.
  std::vector<Lookup> get(std::span<const Key> keys);
  /// Looks keys up in the background. As with `std::async`, destroying the future waits for it.
  std::future<std::vector<Lookup>> get_async(std::vector<Key> keys);

  /// Says which keys have entries. It transfers no values and counts no lookups, but it does mark
  /// the entries as used, which defers their eviction.
  Result<std::vector<bool>> contains(std::span<const Key> keys);

  /// Stores a value. That ends the key's lease and wakes its waiters.
  Result<Stored> put(const Item& item);
  /// Returns one answer for each item, in order. After an error, some items may have been stored.
  Result<std::vector<Stored>> put(std::span<const Item> items);
  /// Stores values in the background. It copies them before it returns.
  std::future<Result<std::vector<Stored>>> put_async(std::span<const Item> items);

  /// Returns a hit, or a miss with the lease to build the key. If another live client holds that
  /// lease, this waits up to `max_wait` for its value. It counts as one lookup. Leases are not
  /// reentrant: asking again for a key that you hold waits like anyone else.
  Claim get_or_lease(const Key& key, std::chrono::milliseconds max_wait = std::chrono::minutes(10));

  [[nodiscard]] Counters counters() const;

 private:
  friend Result<Client> open_without_counting_misses(const Stack& stack, Options options);
  struct State;
  explicit Client(std::shared_ptr<State> state);
  std::shared_ptr<State> state_;
};

}  // namespace stoker::cache
