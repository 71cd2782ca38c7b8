#include "services/contracts/device/arena_plan.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

namespace stoker::agent {

ArenaPlan plan_arena(std::span<const Lifetime> lifetimes) {
  std::vector<std::size_t> order(lifetimes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater{},
                    [&](std::size_t i) { return std::pair(lifetimes[i].bytes, ~i); });

  ArenaPlan plan{std::vector<uint64_t>(lifetimes.size())};
  std::multimap<uint64_t, const Lifetime*> placed;
  for (const std::size_t i : order) {
    const Lifetime& next = lifetimes[i];
    uint64_t offset = 0;
    for (const auto& [start, other] : placed) {
      if (other->last < next.first || next.last < other->first) {
        continue;
      }
      if (offset + next.bytes <= start) {
        break;
      }
      const uint64_t end = start + other->bytes;
      offset = std::max(offset, (end + kBufferAlignment - 1) / kBufferAlignment * kBufferAlignment);
    }
    plan.offsets[i] = offset;
    plan.bytes = std::max(plan.bytes, offset + next.bytes);
    placed.emplace(offset, &next);
  }
  return plan;
}

}  // namespace stoker::agent
