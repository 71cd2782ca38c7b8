#include "checkpoint_stager/slot_ring.h"

#include <algorithm>
#include <tuple>

namespace stoker::checkpoint {

SlotRing::Worth SlotRing::worth(const Place& place) const {
  if (!place.save) {
    return Worth::kEmpty;
  }
  const Staged& save = *place.save;
  bool is_newest = true;
  bool has_complete_successor = false;
  for (const Place& other : places) {
    if (other.save && other.save->info.saved_at > save.info.saved_at) {
      is_newest = false;
      has_complete_successor = has_complete_successor || other.save->complete;
    }
  }
  const bool is_stored =
      save.phase == Staged::Phase::kWritten || save.phase == Staged::Phase::kCommitted;
  if (has_complete_successor || (is_stored && !is_newest) ||
      (save.ended() && save.image->is_archive())) {
    return Worth::kSpare;
  }
  return is_newest || save.complete ? Worth::kLast : Worth::kUnproven;
}

SlotRing::Move SlotRing::next_move(Bytes size, size_t limit, bool can_grow) const {
  using enum Move::Kind;
  const auto cost = [&](const Place& place) {
    const Worth lost = worth(place);
    return std::tuple(place.busy(), std::max(lost, Worth::kSpare), place.capacity < size, lost,
                      place.save ? place.save->info.saved_at : 0);
  };
  const auto cheapest = std::ranges::min_element(places, {}, cost);
  const auto index = static_cast<size_t>(cheapest - places.begin());
  const bool any_idle = cheapest != places.end() && !cheapest->busy();
  const Worth lost = any_idle ? worth(*cheapest) : Worth::kLast;

  if (lost <= Worth::kSpare) {
    return {kTake, index};
  }
  if (std::ranges::any_of(places, [](const Place& place) { return !place.slot; })) {
    return {kWait};
  }
  if (can_grow && places.size() < limit) {
    return {kGrow};
  }
  if (lost == Worth::kUnproven) {
    return {kTake, index};
  }
  if (std::ranges::any_of(places, &Place::busy)) {
    const bool only_storage = std::ranges::none_of(places, [&](const Place& place) {
      return place.busy() && !(place.save && place.save->in_lane) && worth(place) != Worth::kLast;
    });
    const bool writing = std::ranges::any_of(
        places, [](const Place& place) { return place.save && place.save->in_lane; });
    return {writing && only_storage ? kWaitForStorage : kWait};
  }
  // This rank has run ahead of the others. Waiting for them could deadlock the job.
  if (can_grow && limit > 1 && places.size() == limit) {
    return {kGrow};
  }
  if (!any_idle) {
    return {kStuck};
  }
  return {cheapest->save->phase == Staged::Phase::kHeld ? kFlush : kTake, index};
}

Place* SlotRing::find(uint64_t id) {
  const auto found = std::ranges::find(places, id, &Place::id);
  return found == places.end() ? nullptr : &*found;
}

}  // namespace stoker::checkpoint
