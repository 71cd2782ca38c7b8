#pragma once

#include "stoker/cache.h"

namespace stoker::cache {

/// Opens a client whose misses the daemon does not count. The pool uses one, because it repeats
/// lookups that have just missed in its own clients, and each would otherwise count twice.
Result<Client> open_without_counting_misses(const Stack& stack, Options options);

}  // namespace stoker::cache
