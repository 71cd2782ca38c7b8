#include "services/client/cache/transfer.h"

#include <algorithm>
#include <cstring>

#include "services/client/cache/value_memory.h"

namespace stoker::cache {
namespace {

constexpr Bytes kFieldsPerRequest = mebibytes(8);
/// A large value takes two rounds: one to learn its size, and one to fetch it. It takes more only
/// if it is replaced by a larger one in between, so this limit is not normally reached.
constexpr int kMaxRounds = 8;

/// Measures how many items from the front of a list fit in one request.
struct Batch {
  std::size_t count = 0;
  Bytes fields;
  Bytes values;

  /// Counts one more item, or returns false if it does not fit. The first item always fits.
  bool add(const KeyView& key, Bytes value) {
    if (count > 0 && (count == kMaxBatch || fields > kFieldsPerRequest ||
                      values + value > TransferBuffers::kKeptSize)) {
      return false;
    }
    ++count;
    fields += Bytes{key.fields.size()};
    values += value;
    return true;
  }

  /// The extra time that a healthy cache on a slow disk may need: 1 ms for each key, and 50 MB/s.
  Duration allowance() const {
    return std::chrono::milliseconds(count) + Duration(20 * values.count);
  }
};

/// A key that is still to be fetched, by its index, and the size of its value if that is known.
struct Wanted {
  std::size_t index = 0;
  Bytes size;
};

std::string& spare_value() {
  thread_local std::string spare;
  return spare;
}

Error malformed_reply() { return fail(Code::kInternal, "stoker-cache sent a malformed reply"); }

Result<std::string_view> value_of(schema::CacheValue::Reader value, const TransferBuffer* buffer) {
  if (value.isBytes()) {
    return rpc::view(value.getBytes());
  }
  const std::string_view memory = buffer != nullptr ? text_of(buffer->memory.bytes()) : "";
  if (!value.isOffset() || value.getOffset() > memory.size() ||
      value.getSize() > memory.size() - value.getOffset()) {
    return malformed_reply();
  }
  return memory.substr(value.getOffset(), value.getSize());
}

Lookup lookup_of(schema::CacheFound::Reader found, const TransferBuffer* buffer) {
  if (found.isMiss()) {
    return {};
  }
  if (found.isError()) {
    return failed_lookup({Code::kStorageError, found.getError()});
  }
  const auto value = found.isValue() ? value_of(found.getValue(), buffer) : malformed_reply();
  if (!value) {
    return failed_lookup(value.error());
  }
  std::string copy = value->size() > kInlineRoom.count ? std::move(spare_value()) : std::string();
  copy.assign(*value);
  return {Outcome::kHit, std::move(copy), std::chrono::milliseconds(found.getCostMillis())};
}

/// The state of one call of `fetch`. The first round asks for every key, and gets the values that
/// fit in the reply. The daemon gives the sizes of the others, which are `deferred` to the next
/// round, when shared memory of that size is attached.
struct Fetch {
  Connection& connection;
  std::span<const KeyView> keys;
  Counting counting;
  std::vector<Lookup> lookups = std::vector<Lookup>(keys.size());
  std::vector<Wanted> deferred = {};

  Status request(std::span<const Wanted> wanted, const Batch& batch) {
    rpc::Request<schema::CacheGet> request;
    request->setCounting(counting);
    auto list = request->initKeys(static_cast<unsigned>(wanted.size()));
    for (unsigned i = 0; i < list.size(); ++i) {
      write_key(keys[wanted[i].index], list[i]);
    }
    std::unique_ptr<TransferBuffer> buffer;
    if (batch.values > Bytes{}) {
      STOKER_ASSIGN(buffer, connection.buffers().take(batch.values));
    }
    STOKER_ASSIGN(const auto reply,
                  connection.call<schema::CacheGet>(request, batch.allowance(), buffer.get()));
    const auto found = reply->getFound();
    if (found.size() != wanted.size()) {
      return malformed_reply();
    }
    for (unsigned i = 0; i < found.size(); ++i) {
      if (found[i].isNeedsRoom() && found[i].getNeedsRoom() <= kMaxValueSize) {
        deferred.push_back({wanted[i].index, Bytes{found[i].getNeedsRoom()}});
      } else {
        lookups[wanted[i].index] = lookup_of(found[i], buffer.get());
      }
    }
    connection.buffers().give_back(std::move(buffer));
    return {};
  }

  void round(std::span<const Wanted> wanted) {
    while (!wanted.empty()) {
      Batch batch;
      while (batch.count < wanted.size() &&
             batch.add(keys[wanted[batch.count].index], wanted[batch.count].size)) {
      }
      if (const Status status = request(wanted.first(batch.count), batch); !status) {
        give_up(wanted, status.error());
        give_up(std::exchange(deferred, {}), status.error());
        return;
      }
      wanted = wanted.subspan(batch.count);
    }
  }

  void give_up(std::span<const Wanted> wanted, const Error& error) {
    for (const Wanted& one : wanted) {
      lookups[one.index] = failed_lookup(error);
    }
  }
};

Status upload_batch(Connection& connection, std::span<const PutItem> put_items, const Batch& batch,
                    std::vector<PutOutcome>& outcomes) {
  std::unique_ptr<TransferBuffer> buffer;
  if (batch.values > kInlineRoom) {
    STOKER_ASSIGN(buffer, connection.buffers().take(batch.values));
  }
  rpc::Request<schema::CachePut> request;
  auto items = request->initItems(static_cast<unsigned>(put_items.size()));
  std::size_t offset = 0;
  for (unsigned i = 0; i < items.size(); ++i) {
    const PutItem& item = put_items[i];
    write_put_item(item, items[i]);
    auto value = items[i].initValue();
    value.setSize(item.value.size());
    if (buffer) {
      value.setOffset(offset);
      std::copy_n(bytes_of(item.value).data(), item.value.size(), buffer->memory.data() + offset);
      offset += item.value.size();
    } else {
      value.setBytes(rpc::data(item.value));
    }
  }
  STOKER_ASSIGN(const auto reply,
                connection.call<schema::CachePut>(request, batch.allowance(), buffer.get()));
  connection.buffers().give_back(std::move(buffer));
  if (reply->getOutcomes().size() != put_items.size()) {
    return malformed_reply();
  }
  for (const PutOutcome outcome : reply->getOutcomes()) {
    outcomes.push_back(outcome);
  }
  return {};
}

}  // namespace

void reuse_value_memory(std::string value) {
  if (value.size() > kInlineRoom.count && value.capacity() <= TransferBuffers::kKeptSize.count) {
    spare_value() = std::move(value);
  }
}

Lookup failed_lookup(const Error& error) {
  return {.outcome = error.code == Code::kTimeout ? Outcome::kTimeout : Outcome::kError,
          .error = error};
}

std::vector<Lookup> fetch(Connection& connection, std::span<const KeyView> keys,
                          Counting counting) {
  Fetch state{connection, keys, counting};
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (const Status valid = check_key(keys[i]); valid) {
      state.deferred.push_back({i, {}});
    } else {
      state.lookups[i] = failed_lookup(valid.error());
    }
  }
  for (int round = 0; round < kMaxRounds && !state.deferred.empty(); ++round) {
    state.round(std::exchange(state.deferred, {}));
  }
  state.give_up(state.deferred, {Code::kOverloaded, "the value kept growing while it was fetched"});
  return std::move(state.lookups);
}

Result<std::vector<bool>> check_presence(Connection& connection, std::span<const KeyView> keys) {
  std::vector<bool> present;
  while (!keys.empty()) {
    const Batch batch{std::min(keys.size(), kMaxBatch), {}, {}};
    rpc::Request<schema::CacheContains> request;
    auto list = request->initKeys(static_cast<unsigned>(batch.count));
    for (unsigned i = 0; i < list.size(); ++i) {
      STOKER_TRY(check_key(keys[i]));
      write_key({keys[i].space, keys[i].name}, list[i]);
    }
    STOKER_ASSIGN(const auto reply,
                  connection.call<schema::CacheContains>(request, batch.allowance()));
    if (reply->getPresent().size() != batch.count) {
      return malformed_reply();
    }
    for (const bool one : reply->getPresent()) {
      present.push_back(one);
    }
    keys = keys.subspan(batch.count);
  }
  return present;
}

Result<std::vector<PutOutcome>> upload(Connection& connection, std::span<const PutItem> put_items) {
  for (const PutItem& item : put_items) {
    STOKER_TRY(check_key(item.key));
    STOKER_TRY(check_value_size(item.key.name, item.value.size()));
  }
  std::vector<PutOutcome> outcomes;
  while (!put_items.empty()) {
    Batch batch;
    while (batch.count < put_items.size() &&
           batch.add(put_items[batch.count].key, Bytes{put_items[batch.count].value.size()})) {
    }
    STOKER_TRY(upload_batch(connection, put_items.first(batch.count), batch, outcomes));
    put_items = put_items.subspan(batch.count);
  }
  return outcomes;
}

}  // namespace stoker::cache
