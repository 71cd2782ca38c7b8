#pragma once

#include <string>

namespace stoker::cache {

/// Lets this thread's next large hit reuse the memory of a value that has been copied elsewhere,
/// since fresh pages cost more than the rest of a lookup.
void reuse_value_memory(std::string value);

}  // namespace stoker::cache
