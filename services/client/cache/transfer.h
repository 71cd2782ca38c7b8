#pragma once

#include <chrono>
#include <span>
#include <vector>

#include "services/client/cache/connection.h"
#include "services/contracts/cache/wire.h"

/// Moves any number of values of any size, in as many requests as the daemon's limits call for.
namespace stoker::cache {

using Counting = schema::CacheGet::Counting;
using PutOutcome = schema::CachePut::Outcome;

Lookup failed_lookup(const Error& error);

std::vector<Lookup> fetch(Connection& connection, std::span<const KeyView> keys, Counting counting);
Result<std::vector<bool>> check_presence(Connection& connection, std::span<const KeyView> keys);
Result<std::vector<PutOutcome>> upload(Connection& connection, std::span<const PutItem> put_items);

}  // namespace stoker::cache
