#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace stoker::checkpoint {

/// Asks the kernel to put newly allocated blocks on huge pages, since page faults are most of the
/// cost of reading into new memory. Blocks that lie side by side share pages, so small ones gain
/// too. No contents change, and a kernel that refuses is ignored.
void prefer_huge_pages(std::vector<std::span<std::byte>> blocks);

}  // namespace stoker::checkpoint
