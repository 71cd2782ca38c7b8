#pragma once

#include <string>

namespace stoker::cache {

/// Gives back a value that the caller has finished with, so that this thread's next large hit can
/// reuse its memory. Faulting in fresh pages takes longer than all the rest of a lookup.
void reuse_value_memory(std::string value);

}  // namespace stoker::cache
