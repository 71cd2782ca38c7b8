#include "checkpoint_stager/memory/slot_ring.h"

#include <algorithm>
#include <tuple>

namespace stoker::checkpoint {
namespace {

using Replica = StagedSave::Replica;
using State = StagedSave::State;

bool is_writing(const Place& place) { return place.save && place.save->is_queued(); }

}  // namespace

SlotRing::Worth SlotRing::worth(const Place& place) const {
  if (!place.save) {
    return Worth::kEmpty;
  }
  const StagedSave& save = *place.save;
  bool is_newest = true;
  bool has_complete_successor = false;
  bool has_replicated_successor = false;
  for (const Place& other : places) {
    if (other.save && other.save->info.saved_at > save.info.saved_at) {
      is_newest = false;
      has_replicated_successor = has_replicated_successor || other.save->replica == Replica::kSent;
      // A save that has been refused is no substitute for one that can still be stored.
      const bool is_sound = other.save->state() <= State::kCommitted;
      has_complete_successor = has_complete_successor || (other.save->is_complete && is_sound);
    }
  }
  if (save.state() == State::kHeld && save.is_due && save.is_milestone()) {
    return Worth::kLast;
  }
  if (has_complete_successor && !save.is_stored() && save.replica == Replica::kSending) {
    return Worth::kReplicated;
  }
  if (has_complete_successor || (!is_newest && (save.is_stored() || save.has_ended())) ||
      (save.has_ended() && save.destination.as<FileDestination>() != nullptr)) {
    return Worth::kSpare;
  }
  if (is_newest || save.is_complete) {
    return Worth::kLast;
  }
  return save.replica == Replica::kNone || has_replicated_successor ? Worth::kUnproven
                                                                    : Worth::kReplicated;
}

bool SlotRing::is_only_copy(const Place& place) const {
  // A replica becomes due when its host is lost.
  return place.save && place.save->state() == State::kHeld && worth(place) > Worth::kSpare &&
         (holder != Holder::kOtherHost || place.save->is_due);
}

SlotRing::Move SlotRing::next_move(Bytes size, size_t limit,
                                   const std::function<bool()>& can_grow) const {
  using enum Move::Kind;
  const auto cost = [&](const Place& place) {
    const Worth lost = worth(place);
    const bool is_held = place.save && place.save->state() == State::kHeld;
    return std::tuple(place.is_busy(), std::max(lost, Worth::kSpare),
                      lost == Worth::kLast && is_held, place.capacity < size, lost,
                      place.save ? place.save->info.saved_at : 0);
  };
  const auto cheapest = std::ranges::min_element(places, {}, cost);
  const auto index = static_cast<size_t>(cheapest - places.begin());
  const bool any_idle = cheapest != places.end() && !cheapest->is_busy();
  const Worth lost = any_idle ? worth(*cheapest) : Worth::kLast;

  if (lost <= Worth::kSpare) {
    return {kTake, index};
  }
  if (std::ranges::any_of(places, [](const Place& place) { return !place.slot; })) {
    return {kWait};
  }
  // A slow peer may cost one more slot, but never a wait.
  if (places.size() < limit + (lost == Worth::kReplicated ? 1 : 0) && can_grow()) {
    return {kGrow};
  }
  if (lost <= Worth::kReplicated) {
    return {kTake, index};
  }
  if (std::ranges::any_of(places, &Place::is_busy)) {
    const bool only_storage = std::ranges::none_of(places, [&](const Place& place) {
      return place.is_busy() && !is_writing(place) && worth(place) != Worth::kLast;
    });
    return {only_storage && std::ranges::any_of(places, is_writing) ? kWaitForStorage : kWait};
  }
  // This rank has run ahead of the others. Waiting for them could deadlock the job.
  if (limit > 1 && places.size() == limit && can_grow()) {
    return {kGrow};
  }
  if (!any_idle) {
    return {kNoRoom};
  }
  return {cheapest->save->state() == State::kHeld ? kFlush : kTake, index};
}

Place* SlotRing::find(uint64_t id) {
  const auto found = std::ranges::find(places, id, &Place::id);
  return found == places.end() ? nullptr : &*found;
}

const StagedSave* SlotRing::newest() const {
  const StagedSave* found = nullptr;
  for (const Place& place : places) {
    if (place.save && (found == nullptr || place.save->info.saved_at > found->info.saved_at)) {
      found = place.save.get();
    }
  }
  return found;
}

void SlotRing::note_commits() {
  for (const Place& place : places) {
    if (place.save && place.save->state() == State::kCommitted) {
      committed_at = std::max(committed_at, place.save->info.saved_at);
    }
  }
}

}  // namespace stoker::checkpoint
