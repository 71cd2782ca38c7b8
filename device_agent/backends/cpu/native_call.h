#pragma once

#include <cstdint>
#include <span>

#include "stoker/backend.h"

namespace stoker::agent {

/// Calls a C function that returns void and whose parameters, at most 32, are known only at run
/// time. `words` holds one value for each parameter, encoded as in `StokerLaunch::arguments`.
void call_native(void* function, std::span<const StokerParameter> parameters,
                 const uint64_t* words);

}  // namespace stoker::agent
