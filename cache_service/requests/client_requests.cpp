#include <algorithm>

#include "cache_service/requests/client_memory.h"
#include "cache_service/requests/requests.h"

namespace stoker::cache {
namespace {

using Counting = schema::CacheGet::Counting;
using State = Store::Found::State;

/// A build time of over a year is a client's mistake, and would swamp the sum of time saved.
constexpr std::uint64_t kLongestCostMillis = 365ULL * 24 * 3600 * 1000;

Status check_count(std::size_t count) {
  if (count > kMaxBatch) {
    return fail(Code::kInvalidArgument, "a cache request has {} keys; the limit is {}", count,
                kMaxBatch);
  }
  return {};
}

Status check_keys(capnp::List<schema::CacheKey>::Reader keys) {
  STOKER_TRY(check_count(keys.size()));
  for (const auto key : keys) {
    STOKER_TRY(check_key(read_key(key)));
  }
  return {};
}

/// The space for the values of one reply. They go into the client's shared memory if it sent any,
/// and otherwise into the message itself.
class ReplyRoom {
 public:
  ReplyRoom(std::optional<ClientMemory> memory, Bytes asked)
      : memory_(std::move(memory)), inline_(std::clamp(asked, kInlineRoom, kMaxRemoteValue)) {}

  Bytes left() const { return (memory_ ? memory_->size() : inline_) - used_; }

  Status place(std::string_view bytes, schema::CacheValue::Builder value) {
    value.setSize(bytes.size());
    if (memory_) {
      value.setOffset(used_.count);
      STOKER_TRY(memory_->write(used_.count, bytes));
    } else {
      value.setBytes(rpc::data(bytes));
    }
    used_ += Bytes{bytes.size()};
    return {};
  }

 private:
  std::optional<ClientMemory> memory_;
  Bytes inline_;
  Bytes used_;
};

/// Fills in `out` for one key of a `CacheGet`. A miss leaves it as it is.
Status look_up(const RequestContext& context, Store& store, const KeyView& key, Counting counting,
               ReplyRoom& room, schema::CacheFound::Builder out) {
  const std::string address = address_of(key);
  Status placed;
  STOKER_ASSIGN(const auto found, store.get(address, room.left(), [&](std::string_view value) {
    placed = room.place(value, out.initValue());
  }));
  STOKER_TRY(placed);

  if (found.state == State::kTooLarge) {
    out.setNeedsRoom(found.entry.size.count);
  } else if (found.state == State::kRead) {
    out.setCostMillis(static_cast<std::uint64_t>(found.entry.cost.count()));
    if (counting != Counting::NONE) {
      store.note_use(address);
      context.metrics.hits.Increment();
      context.metrics.read_bytes.Increment(static_cast<double>(found.entry.size.count));
      context.metrics.saved_seconds.Increment(to_seconds(found.entry.cost));
    }
  } else if (counting == Counting::ALL) {
    context.metrics.misses.Increment();
    context.misses.note_miss(key, context.clock.wall());
  }
  return {};
}

Result<Store::PutResult> store_item(const RequestContext& context,
                                    schema::CachePut::Item::Reader item,
                                    const std::optional<ClientMemory>& memory) {
  const KeyView key = read_key(item.getKey());
  const auto value = item.getValue();
  STOKER_TRY(check_key(key));
  const Bytes size{value.isBytes() ? value.getBytes().size() : value.getSize()};
  STOKER_TRY(check_value_size(key.name, size.count));

  std::string copy;
  if (!value.isBytes()) {
    if (!value.isOffset() || !memory) {
      return fail(Code::kInvalidArgument, "a value is neither in the request nor in a memfd");
    }
    STOKER_ASSIGN(copy, memory->read(value.getOffset(), size));
  }
  const PutItem put{
      .key = key,
      .value = value.isBytes() ? rpc::view(value.getBytes()) : copy,
      .replace = item.getReplace(),
      .pin = item.getPin(),
      .cost = std::chrono::milliseconds(std::min(item.getCostMillis(), kLongestCostMillis))};
  STOKER_ASSIGN(const auto written, context.store_manager.put(put));
  if (written == Store::PutResult::kStored) {
    context.metrics.stored.Increment();
    context.metrics.written_bytes.Increment(static_cast<double>(size.count));
    context.tiers.write_behind(address_of(key), put.replace);
  } else {
    context.metrics.kept.Increment();
  }
  return written;
}

schema::CachePut::Outcome outcome_of(Store::PutResult written) {
  using Outcome = schema::CachePut::Outcome;
  if (written == Store::PutResult::kStored) {
    return Outcome::STORED;
  }
  return written == Store::PutResult::kSame ? Outcome::SAME : Outcome::LOST;
}

}  // namespace

std::vector<TierEntry> find_absent(const RequestContext& context,
                                   capnp::List<schema::CacheKey>::Reader keys) {
  std::vector<TierEntry> absent;
  const auto store = context.store_manager.read();
  if (!store || !check_keys(keys)) {
    return absent;
  }
  for (const auto wire : keys) {
    const KeyView key = read_key(wire);
    std::string address = address_of(key);
    if (const auto entry = (*store)->find(address); entry && !*entry) {
      absent.push_back({std::move(address), std::string(key.fields)});
    }
  }
  return absent;
}

ReplyOrError<schema::CacheGet> serve(const RequestContext& context,
                                     const rpc::Call<schema::CacheGet>& call) {
  const auto keys = call.request().getKeys();
  const Counting counting = call.request().getCounting();
  STOKER_TRY(check_keys(keys));
  STOKER_ASSIGN(auto memory, ClientMemory::from(call.take_descriptors()));
  ReplyRoom room(std::move(memory), {call.request().getRoom()});

  const auto store = context.store_manager.read();
  rpc::Call<schema::CacheGet>::Reply reply;
  auto found = reply->initFound(keys.size());
  for (unsigned i = 0; i < keys.size(); ++i) {
    const Status status =
        store ? look_up(context, **store, read_key(keys[i]), counting, room, found[i])
              : store.error();
    if (!status) {
      found[i].setError(status.error().message);
      context.metrics.errors.Increment(counting == Counting::NONE ? 0 : 1);
    }
  }
  return reply;
}

ReplyOrError<schema::CacheContains> serve(const RequestContext& context,
                                          const rpc::Call<schema::CacheContains>& call) {
  const auto keys = call.request().getKeys();
  STOKER_TRY(check_keys(keys));
  STOKER_ASSIGN(const auto store, context.store_manager.read());
  rpc::Call<schema::CacheContains>::Reply reply;
  auto present = reply->initPresent(keys.size());
  for (unsigned i = 0; i < keys.size(); ++i) {
    const std::string address = address_of(read_key(keys[i]));
    STOKER_ASSIGN(const auto entry, store->find(address));
    present.set(i, entry.has_value());
    if (entry) {
      store->note_use(address);
    }
  }
  return reply;
}

ReplyOrError<schema::CachePut> serve(const RequestContext& context,
                                     const rpc::Call<schema::CachePut>& call) {
  const auto items = call.request().getItems();
  STOKER_TRY(check_count(items.size()));
  STOKER_ASSIGN(const auto memory, ClientMemory::from(call.take_descriptors()));
  rpc::Call<schema::CachePut>::Reply reply;
  auto outcomes = reply->initOutcomes(items.size());
  for (unsigned i = 0; i < items.size(); ++i) {
    const auto written = store_item(context, items[i], memory);
    if (!written) {
      context.metrics.refused.Increment(items.size() - i);
      return written.error();
    }
    outcomes.set(i, outcome_of(*written));
  }
  return reply;
}

}  // namespace stoker::cache
