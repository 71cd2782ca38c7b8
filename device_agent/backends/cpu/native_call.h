#pragma once

#include <cstdint>
#include <span>

#include "stoker/backend.h"

namespace stoker::agent {

/// Calls a C function that returns void, whose at most 32 parameters are known only at run time.
/// `words` has one for each, as in `StokerLaunch::arguments`.
void call_native(void* function, std::span<const StokerParameter> parameters,
                 const uint64_t* words);

}  // namespace stoker::agent
