#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace stoker::agent {

inline constexpr uint64_t kBufferAlignment = 256;

/// Memory that is needed from step `first` to step `last`, both included.
struct Lifetime {
  uint64_t bytes = 0;
  std::size_t first = 0;
  std::size_t last = 0;
};

struct ArenaPlan {
  std::vector<uint64_t> offsets;
  uint64_t bytes = 0;
};

/// Places each so that none overlaps another that is needed at the same step: largest first, at
/// the lowest aligned offset that is free.
ArenaPlan plan_arena(std::span<const Lifetime> lifetimes);

}  // namespace stoker::agent
