#pragma once

#include "services/contracts/cache/cache_key.h"
#include "services/rpc/message.h"
#include "services/schema/cache.capnp.h"

namespace stoker::cache {

/// The most bytes of values that one message carries between processes of one host. Anything larger
/// goes through shared memory.
inline constexpr Bytes kInlineRoom = kibibytes(512);

/// The largest value that goes to another host or to an object store.
inline constexpr Bytes kMaxRemoteValue = mebibytes(48);

inline void write_key(const KeyView& key, schema::CacheKey::Builder out) {
  out.setSpace(rpc::data(key.space));
  out.setName(rpc::data(key.name));
  if (!key.fields.empty()) {
    out.setFields(rpc::data(key.fields));
  }
}

/// Writes all of `item` but its value, which the caller puts in the message or in shared memory.
inline void write_put_item(const PutItem& item, schema::CachePut::Item::Builder out) {
  write_key(item.key, out.initKey());
  out.setReplace(item.replace);
  out.setPin(item.pin);
  out.setCostMillis(item.cost.count() > 0 ? static_cast<std::uint64_t>(item.cost.count()) : 0);
}

/// The result points into the message.
inline KeyView read_key(schema::CacheKey::Reader key) {
  return {rpc::view(key.getSpace()), rpc::view(key.getName()), rpc::view(key.getFields())};
}

}  // namespace stoker::cache
