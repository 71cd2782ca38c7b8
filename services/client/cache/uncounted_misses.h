#pragma once

#include "stoker/cache.h"

namespace stoker::cache {

/// A client that repeats another's lookups, so the daemon does not count its misses again.
Result<Client> open_without_counting_misses(const Stack& stack, Options options);

}  // namespace stoker::cache
