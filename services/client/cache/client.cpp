#include <algorithm>
#include <array>
#include <atomic>
#include <deque>

#include "services/client/cache/held_lease.h"
#include "services/client/cache/transfer.h"
#include "services/client/cache/uncounted_misses.h"
#include "services/stack/connect.h"
#include "stoker/cache.h"

namespace stoker::cache {
namespace {

/// A client that waits for a lease asks again this often, so that it notices if the daemon hangs.
constexpr std::chrono::milliseconds kLeasePoll = 1s;
constexpr std::chrono::milliseconds kLongestWait = std::chrono::hours(24 * 365);

/// Turns `Key`s into `KeyView`s of one namespace, and owns the encoded fields that those point to.
class KeyViews {
 public:
  explicit KeyViews(std::string_view space) : space_(space) {}

  const KeyView& add(const Key& key) {
    std::string_view fields;
    if (!key.fields.empty()) {
      fields = fields_.emplace_back(encode_fields(key.fields));
    }
    return views_.emplace_back(KeyView{space_, key.name, fields});
  }
  std::span<const KeyView> all() const { return views_; }

 private:
  std::string_view space_;
  std::deque<std::string> fields_;
  std::vector<KeyView> views_;
};

}  // namespace

struct Client::State {
  std::shared_ptr<Connection> connection;
  std::string space;
  Counting counting = Counting::ALL;
  std::array<std::atomic<std::uint64_t>, 4> outcomes{};

  std::atomic<std::uint64_t>& count(Outcome outcome) {
    return outcomes.at(static_cast<std::size_t>(outcome));
  }
};

Client::Client(std::shared_ptr<State> state) : state_(std::move(state)) {}

Result<Client> Client::open(const Stack& stack, Options options) {
  if (options.space.empty()) {
    STOKER_ASSIGN(options.space, namespace_from_environment("default"));
  }
  STOKER_TRY(check_namespace(options.space));
  if (options.timeout <= 0ms) {
    return fail(Code::kInvalidArgument, "the cache timeout must be at least a millisecond");
  }
  STOKER_ASSIGN(const auto channel, channel_options(stack, Daemon::kCache));
  auto state = std::make_shared<State>();
  state->connection = std::make_shared<Connection>(channel, std::min(options.timeout, kLongestWait),
                                                   Connection::Guard::kBreaker);
  state->space = std::move(options.space);
  return Client(std::move(state));
}

Result<Client> open_without_counting_misses(const Stack& stack, Options options) {
  STOKER_ASSIGN(Client client, Client::open(stack, std::move(options)));
  client.state_->counting = Counting::HITS;
  return client;
}

Lookup Client::get(const Key& key) { return std::move(get({&key, 1}).front()); }

std::vector<Lookup> Client::get(std::span<const Key> keys) {
  KeyViews views(state_->space);
  for (const Key& key : keys) {
    views.add(key);
  }
  auto lookups = fetch(*state_->connection, views.all(), state_->counting);
  for (const Lookup& lookup : lookups) {
    ++state_->count(lookup.outcome);
  }
  return lookups;
}

std::future<std::vector<Lookup>> Client::get_async(std::vector<Key> keys) {
  return std::async(std::launch::async,
                    [self = *this, keys = std::move(keys)]() mutable { return self.get(keys); });
}

Result<std::vector<bool>> Client::contains(std::span<const Key> keys) {
  std::vector<KeyView> views;
  views.reserve(keys.size());
  for (const Key& key : keys) {
    views.push_back({state_->space, key.name});
  }
  return check_presence(*state_->connection, views);
}

Result<Stored> Client::put(const Item& item) {
  STOKER_ASSIGN(auto stored, put({&item, 1}));
  return std::move(stored.front());
}

Result<std::vector<Stored>> Client::put(std::span<const Item> items) {
  KeyViews views(state_->space);
  std::vector<PutItem> put_items;
  put_items.reserve(items.size());
  for (const Item& item : items) {
    put_items.push_back({.key = views.add(item.key),
                         .value = item.value,
                         .replace = item.mode == PutMode::kReplace,
                         .cost = item.cost});
  }
  STOKER_ASSIGN(const auto outcomes, upload(*state_->connection, put_items));

  // Where a key already had a different value, fetch that for the caller to use in place of its
  // own.
  std::vector<KeyView> lost;
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (outcomes[i] == PutOutcome::LOST) {
      lost.push_back({state_->space, items[i].key.name});
    }
  }
  auto winners = fetch(*state_->connection, lost, Counting::NONE);
  auto winner = winners.begin();
  std::vector<Stored> stored(items.size());
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (outcomes[i] == PutOutcome::LOST) {
      if (winner->error) {
        return *winner->error;
      }
      // If the earlier value has been removed since the put, the caller may as well keep its own.
      if (winner->hit()) {
        stored[i].winner = std::move(winner->value);
      }
      ++winner;
    }
  }
  return stored;
}

std::future<Result<std::vector<Stored>>> Client::put_async(std::span<const Item> items) {
  std::vector<std::string> values;
  values.reserve(items.size());
  for (const Item& item : items) {
    values.emplace_back(item.value);
  }
  return std::async(std::launch::async,
                    [self = *this, values = std::move(values),
                     copies = std::vector(items.begin(), items.end())]() mutable {
                      for (std::size_t i = 0; i < copies.size(); ++i) {
                        copies[i].value = values[i];
                      }
                      return self.put(copies);
                    });
}

Claim Client::get_or_lease(const Key& key, std::chrono::milliseconds max_wait) {
  using Answer = Lease::Held::Answer;
  const Deadline give_up = Deadline::after(std::clamp(max_wait, 0ms, kLongestWait));
  const KeyView bare{state_->space, key.name};
  const auto finish = [this](Lookup lookup) {
    ++state_->count(lookup.outcome);
    return Claim{std::move(lookup), {}};
  };

  // Look the key up and ask for its lease in turn, until it hits, the lease is granted or declined,
  // or the wait is over. Misses in this loop are not counted, so that the call counts as one
  // lookup.
  std::unique_ptr<Lease::Held> held;
  Answer answer = Answer::AGAIN;
  do {
    Lookup lookup = std::move(fetch(*state_->connection, {&bare, 1}, Counting::HITS).front());
    if (lookup.outcome != Outcome::kMiss) {
      return finish(std::move(lookup));
    }
    if (!held) {
      held = std::make_unique<Lease::Held>(state_->connection, bare);
    }
    const auto asked = held->ask(
        std::min(kLeasePoll, std::chrono::ceil<std::chrono::milliseconds>(give_up.remaining())));
    if (!asked) {
      return finish(failed_lookup(asked.error()));
    }
    answer = *asked;
  } while (answer == Answer::AGAIN && !give_up.expired());

  // Look once more, because the previous holder may have stored the value between the last lookup
  // and the grant. This lookup sends the key's fields, so a miss is counted and can be explained.
  Claim claim{get(key), {}};
  if (answer == Answer::GRANTED && claim.lookup.outcome == Outcome::kMiss) {
    claim.lease.held_ = std::move(held);
  }
  return claim;
}

Counters Client::counters() const {
  return {.hits = state_->count(Outcome::kHit),
          .misses = state_->count(Outcome::kMiss),
          .errors = state_->count(Outcome::kError),
          .timeouts = state_->count(Outcome::kTimeout)};
}

}  // namespace stoker::cache
