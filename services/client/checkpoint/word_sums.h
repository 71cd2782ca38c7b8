#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace stoker::checkpoint {

/// Lays the 64-bit words of each run out in rows of `row_words`, and gives the sum of each row and
/// then of each column. Bytes after the last whole row are left out, so a run without one has no
/// sums. A GPU can take the same sums at the speed of its memory, to vouch for a copy.
std::vector<std::vector<uint64_t>> sum_words(std::span<const std::span<const std::byte>> runs,
                                             size_t row_words);

}  // namespace stoker::checkpoint
