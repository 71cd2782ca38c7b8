#pragma once

#include <chrono>
#include <span>
#include <vector>

#include "services/client/cache/connection.h"
#include "services/contracts/cache/wire.h"

/// Sends lookups and puts to the daemon, split into as many requests as its limits call for. Small
/// values travel in the messages, and large ones through shared memory. Each function returns one
/// result for each key, in order, and is thread-safe.
namespace stoker::cache {

using Counting = schema::CacheGet::Counting;
using PutOutcome = schema::CachePut::Outcome;

/// The lookup that reports `error`, as a timeout or as an error.
Lookup failed_lookup(const Error& error);

/// Looks up values. `counting` says which outcomes the daemon adds to its metrics.
std::vector<Lookup> fetch(Connection& connection, std::span<const KeyView> keys, Counting counting);
/// Returns whether each key has an entry, without moving any value.
Result<std::vector<bool>> check_presence(Connection& connection, std::span<const KeyView> keys);
/// Stores values. After an error, some of them may have been stored.
Result<std::vector<PutOutcome>> upload(Connection& connection, std::span<const PutItem> put_items);

}  // namespace stoker::cache
