#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace stoker::agent {

/// Every buffer, and every temporary in a graph's arena, starts at a multiple of this many bytes.
inline constexpr uint64_t kBufferAlignment = 256;

/// A temporary that is needed from step `first` to step `last` of a graph, inclusive.
struct Lifetime {
  uint64_t bytes = 0;
  std::size_t first = 0;
  std::size_t last = 0;
};

/// The byte offset of each temporary, in the order given, and the size of the arena that holds
/// them.
struct ArenaPlan {
  std::vector<uint64_t> offsets;
  uint64_t bytes = 0;
};

/// Packs the temporaries into one arena, so that two share memory only if no step needs both. The
/// largest is placed first, and each goes at the lowest aligned offset that is free.
ArenaPlan plan_arena(std::span<const Lifetime> lifetimes);

}  // namespace stoker::agent
