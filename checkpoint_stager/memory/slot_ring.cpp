#include "checkpoint_stager/memory/slot_ring.h"

#include <algorithm>
#include <tuple>

namespace stoker::checkpoint {
namespace {

using Replica = StagedSave::Replica;
using State = StagedSave::State;

bool is_writing(const RingEntry& entry) { return entry.save && entry.save->is_queued(); }

}  // namespace

SlotRing::OverwriteCost SlotRing::overwrite_cost(const RingEntry& entry) const {
  if (!entry.save) {
    return OverwriteCost::kEmpty;
  }
  const StagedSave& save = *entry.save;
  bool is_newest = true;
  bool has_complete_successor = false;
  bool has_replicated_successor = false;
  for (const RingEntry& other : entries) {
    if (other.save && other.save->info.saved_at > save.info.saved_at) {
      is_newest = false;
      has_replicated_successor = has_replicated_successor || other.save->replica == Replica::kSent;
      // A save that has been refused is no substitute for one that can still be stored.
      const bool is_sound = other.save->state() <= State::kCommitted;
      has_complete_successor = has_complete_successor || (other.save->is_complete && is_sound);
    }
  }
  if (save.state() == State::kHeld && save.is_due && save.is_milestone()) {
    return OverwriteCost::kEssential;
  }
  if (has_complete_successor && !save.is_stored() && save.replica == Replica::kSending) {
    return OverwriteCost::kReplicated;
  }
  if (has_complete_successor || (!is_newest && (save.is_stored() || save.has_ended())) ||
      (save.has_ended() && save.destination.as<FileDestination>() != nullptr)) {
    return OverwriteCost::kSpare;
  }
  if (is_newest || save.is_complete) {
    return OverwriteCost::kEssential;
  }
  return save.replica == Replica::kNone || has_replicated_successor ? OverwriteCost::kUnproven
                                                                    : OverwriteCost::kReplicated;
}

bool SlotRing::is_only_copy(const RingEntry& entry) const {
  // A replica counts only once its host is lost, which makes it due in storage.
  return entry.save && entry.save->state() == State::kHeld &&
         overwrite_cost(entry) > OverwriteCost::kSpare &&
         (holder != Holder::kOtherHost || entry.save->is_due);
}

SlotRing::Move SlotRing::next_move(Bytes size, size_t limit,
                                   const std::function<bool()>& can_grow) const {
  using enum Move::Kind;
  // Prefer an idle slot, then one whose loss costs least, then one that needs no flush, then one
  // that is large enough, and then the oldest.
  const auto cost = [&](const RingEntry& entry) {
    const OverwriteCost lost = overwrite_cost(entry);
    const bool is_held = entry.save && entry.save->state() == State::kHeld;
    return std::tuple(entry.is_busy(), std::max(lost, OverwriteCost::kSpare),
                      lost == OverwriteCost::kEssential && is_held, entry.capacity < size, lost,
                      entry.save ? entry.save->info.saved_at : 0);
  };
  const auto cheapest = std::ranges::min_element(entries, {}, cost);
  const auto index = static_cast<size_t>(cheapest - entries.begin());
  const bool any_idle = cheapest != entries.end() && !cheapest->is_busy();
  const OverwriteCost lost = any_idle ? overwrite_cost(*cheapest) : OverwriteCost::kEssential;

  if (lost <= OverwriteCost::kSpare) {
    return {kTake, index};
  }
  if (std::ranges::any_of(entries, [](const RingEntry& entry) { return !entry.slot; })) {
    return {kWait};
  }
  // To spare a save that the peer needs, the ring may exceed its limit by one slot. If it cannot,
  // that save is overwritten, since training must never wait for the peer.
  if (entries.size() < limit + (lost == OverwriteCost::kReplicated ? 1 : 0) && can_grow()) {
    return {kGrow};
  }
  if (lost <= OverwriteCost::kReplicated) {
    return {kTake, index};
  }
  if (std::ranges::any_of(entries, &RingEntry::is_busy)) {
    const bool only_storage = std::ranges::none_of(entries, [&](const RingEntry& entry) {
      return entry.is_busy() && !is_writing(entry) &&
             overwrite_cost(entry) != OverwriteCost::kEssential;
    });
    return {only_storage && std::ranges::any_of(entries, is_writing) ? kWaitForStorage : kWait};
  }
  // Every slot is idle and essential, so this rank has run ahead of the others. Waiting for them
  // could deadlock the job, so exceed the limit by one slot, or else give up the cheapest.
  if (limit > 1 && entries.size() == limit && can_grow()) {
    return {kGrow};
  }
  if (!any_idle) {
    return {kNoRoom};
  }
  return {cheapest->save->state() == State::kHeld ? kFlush : kTake, index};
}

RingEntry* SlotRing::find(uint64_t id) {
  const auto found = std::ranges::find(entries, id, &RingEntry::id);
  return found == entries.end() ? nullptr : &*found;
}

const StagedSave* SlotRing::newest() const {
  const StagedSave* found = nullptr;
  for (const RingEntry& entry : entries) {
    if (entry.save && (found == nullptr || entry.save->info.saved_at > found->info.saved_at)) {
      found = entry.save.get();
    }
  }
  return found;
}

void SlotRing::note_commits() {
  for (const RingEntry& entry : entries) {
    if (entry.save && entry.save->state() == State::kCommitted) {
      committed_at = std::max(committed_at, entry.save->info.saved_at);
    }
  }
}

}  // namespace stoker::checkpoint
