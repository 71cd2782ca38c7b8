#pragma once

#include "stoker/cache.h"

namespace stoker::cache {

/// A client that repeats another's lookups, so the daemon does not count its misses again.
Result<Client> open_repeating(const Stack& stack, Options options);

}  // namespace stoker::cache
