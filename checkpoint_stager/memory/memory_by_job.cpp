#include "checkpoint_stager/memory/memory_by_job.h"

#include <algorithm>

namespace stoker::checkpoint {
namespace {

std::string held_for(SlotRing::Holder holder) {
  return holder == SlotRing::Holder::kSession  ? "trainer"
         : holder == SlotRing::Holder::kNobody ? "restart"
                                               : "peer";
}

}  // namespace

host::JobSeries::Values memory_by_job(const std::list<std::shared_ptr<SlotRing>>& rings,
                                      const std::string& user) {
  host::JobSeries::Values all;
  for (const auto& ring : rings) {
    for (const RingEntry& entry : ring->entries) {
      if (entry.slot) {
        all[{ring->job, user, {{"held_for", held_for(ring->holder)}}}] +=
            static_cast<double>(entry.capacity.count);
      }
    }
  }
  using Series = std::pair<host::JobSeries::Key, double>;
  std::vector<Series> by_size(all.begin(), all.end());
  std::ranges::stable_sort(by_size, std::greater(), &Series::second);
  host::JobSeries::Values bounded;
  for (auto& [key, bytes] : by_size) {
    if (bounded.size() >= host::kMostLabelledJobs) {
      key.job = {.id = "", .name = "(others)"};
    }
    bounded[key] += bytes;
  }
  return bounded;
}

}  // namespace stoker::checkpoint
