#include "checkpoint_stager/memory/slot_pool.h"

#include <sys/ioctl.h>

#include <algorithm>
#include <tuple>

#include "checkpoint_stager/handover/descriptor_store.h"
#include "checkpoint_stager/memory/slot_memory.h"
#include "checkpoint_stager/retry_on_exhaustion.h"
#include "common/catching.h"
#include "common/random.h"
#include "common/resources.h"
#include "services/host/log.h"

namespace stoker::checkpoint {
namespace {

using Holder = SlotRing::Holder;
using State = StagedSave::State;
using OverwriteCost = SlotRing::OverwriteCost;

/// Each slot holds a descriptor, so the budget alone is not enough of a limit on small ones.
constexpr size_t kMaxOrphanedRings = 64;
/// A ring of replicas holds the last whole replica, and the one that is arriving.
constexpr size_t kReplicaSlots = 2;

Bytes whole_pages(Bytes size) {
  return {(size.count + kDirectAlignment - 1) / kDirectAlignment * kDirectAlignment};
}

Bytes excess(Bytes amount, Bytes over) { return amount - std::min(amount, over); }

/// The memory that slots must always leave free, for what jobs allocate from moment to moment.
Bytes safety_margin() {
  return std::clamp(Bytes{usable_memory().count / 16}, mebibytes(64), gibibytes(2));
}

/// Detaches the entry's save from its slot, so that the slot can be reused or freed.
void vacate(SlotRing& ring, RingEntry& entry) {
  ring.note_commits();
  if (const std::shared_ptr<StagedSave> save = std::exchange(entry.save, nullptr)) {
    save->release_slot();
  }
}

/// Whether the ring's trainer has exited with 0 after all, so that no restart will come.
bool has_succeeded(const SlotRing& ring) {
  int waiting = 0;
  return ring.success_pipe && ::ioctl(ring.success_pipe.get(), FIONREAD, &waiting) == 0 &&
         waiting > 0;
}

}  // namespace

void SlotPool::set_budget(Bytes budget) {
  budget_ = budget;
  publish_gauges();
}

SlotPool::Ring SlotPool::add_ring(const WriterOptions& writer, Holder holder) {
  const Ring ring = rings_.emplace_back(std::make_shared<SlotRing>());
  ring->job = writer.job;
  ring->rank = writer.rank;
  ring->holder = holder;
  ring->idle_since = context_.clock.now();
  return ring;
}

void SlotPool::inherit(SlotRing& ring, const std::string& directory_identity) {
  for (const Ring& other : rings_) {
    const StagedSave* const save = other->newest();
    if (other->holder == Holder::kNobody && other->rank == ring.rank && save != nullptr &&
        save->destination.claim() && save->destination.store().identity() == directory_identity) {
      drop_if(*other, [](const RingEntry& entry) { return !entry.slot; });
      std::ranges::move(std::exchange(other->entries, {}), std::back_inserter(ring.entries));
      ring.committed_at = std::max(ring.committed_at, other->committed_at);
    }
  }
  publish_gauges();
}

Bytes SlotPool::used() const {
  Bytes total;
  for (const Ring& ring : rings_) {
    for (const RingEntry& entry : ring->entries) {
      total += entry.capacity;
    }
  }
  return total;
}

Bytes SlotPool::capacity_for(Bytes size, uint32_t times_outgrown) const {
  // Leave a little room to spare, since the values and the structure vary from save to save. A save
  // waits for each new slot, so a state that keeps growing gets more, up to an eighth of its size.
  const uint64_t factor = uint64_t{1} << (2 * std::min(times_outgrown, 3U));
  const Bytes roomy =
      whole_pages(size + Bytes{factor * (kibibytes(64).count + (size.count / 512))});
  return roomy <= budget_ ? roomy : whole_pages(size);
}

// Jobs must be able to grow back to their peaks. A slot that a save can do without must also leave
// room for another of its size, and one that is made ahead must leave room for two, since the job
// has yet to allocate its gradients and its optimizer's state.
Bytes SlotPool::shortfall(Bytes capacity, Need need) const {
  const uint64_t slots = need == Need::kFirstSlot ? 1 : need == Need::kAnotherSlot ? 2 : 3;
  Bytes wanted = Bytes{slots * capacity.count} + safety_margin();
  for (const Ring& ring : rings_) {
    wanted += ring->holder == Holder::kSession ? ring->below_peak : Bytes{};
    for (const RingEntry& entry : ring->entries) {
      wanted += entry.slot ? Bytes{} : entry.capacity;
    }
  }
  return std::max(excess(used() + capacity, budget_), excess(wanted, free_memory()));
}

// Returns the slots that could be freed, cheapest first. A dead job's slots give way to anyone, and
// a replica gives way to any save. A live rank gives up all its slots but one, and only to a rank
// that has none. With no `requester`, memory is running out, and even that last one may go.
std::vector<SlotPool::Victim> SlotPool::spare_slots(const SlotRing* requester, Need need) const {
  std::vector<std::tuple<bool, OverwriteCost, Instant, SlotRing*, const RingEntry*>> candidates;
  for (const Ring& ring : rings_) {
    const bool is_live = ring->holder == Holder::kSession;
    const bool yields = is_live ? need == Need::kFirstSlot
                                : ring->holder == Holder::kNobody || need != Need::kAheadOfUse;
    for (const RingEntry& entry : ring->entries) {
      if (yields && ring.get() != requester && !entry.is_busy() && !ring->is_only_copy(entry)) {
        candidates.emplace_back(is_live, ring->overwrite_cost(entry), ring->idle_since, ring.get(),
                                &entry);
      }
    }
  }
  std::ranges::sort(candidates);
  std::vector<Victim> victims;
  for (const auto& [is_live, overwrite_cost, since, ring, entry] : candidates) {
    const auto taken = static_cast<size_t>(std::ranges::count(victims, ring, &Victim::ring));
    if (!is_live || requester == nullptr || taken + 1 < ring->entries.size()) {
      victims.push_back({ring, entry->id, entry->capacity});
    }
  }
  return victims;
}

std::optional<std::vector<SlotPool::Victim>> SlotPool::find_room(const SlotRing& requester,
                                                                 Bytes capacity, Need need) const {
  Bytes missing = shortfall(capacity, need);
  std::vector<Victim> victims;
  for (const Victim& victim : spare_slots(&requester, need)) {
    if (missing > Bytes{}) {
      victims.push_back(victim);
      missing = excess(missing, victim.capacity);
    }
  }
  return missing == Bytes{} ? std::optional(victims) : std::nullopt;
}

std::string SlotPool::why_no_room(SlotRing& ring, Bytes size) const {
  if (ring.growth_failure) {
    return std::exchange(ring.growth_failure, std::nullopt)->message;
  }
  if (size > excess(budget_, used())) {
    return fmt::format(
        "a slot needs {} and {} of the stager's {} budget is free; raise stager.memory_budget",
        size, excess(budget_, used()), budget_);
  }
  return fmt::format(
      "a slot needs {}, and the host or cgroup has only {} free, which the job may need", size,
      free_memory());
}

SlotPool::Offer SlotPool::acquire(const Ring& ring, Bytes size, size_t limit) {
  using Move = SlotRing::Move::Kind;
  if (size > budget_ || whole_pages(size) > budget_) {
    return {.kind = Offer::Kind::kNoRoom, .reason = why_no_room(*ring, size)};
  }
  for (;;) {
    Bytes capacity = capacity_for(size, ring->times_outgrown);
    std::optional<std::vector<Victim>> room;
    const SlotRing::Move move = ring->next_move(size, limit, [&] {
      const Need need = ring->entries.empty() ? Need::kFirstSlot : Need::kAnotherSlot;
      // Room to grow is not worth another job's slot.
      if (ring->times_outgrown != 0 && shortfall(capacity, need) > Bytes{}) {
        capacity = capacity_for(size);
      }
      room = find_room(*ring, capacity, need);
      return room && !ring->growth_failure;
    });
    switch (move.kind) {
      case Move::kGrow:
        grow(ring, capacity, *room);
        return {Offer::Kind::kWait};
      case Move::kFlush:
        return {.kind = Offer::Kind::kFlushFirst,
                .save = ring->entries[move.index].save,
                .reason = "every slot that there is room for holds a step that is not stored yet"};
      case Move::kWait:
        return {Offer::Kind::kWait};
      case Move::kWaitForStorage:
        return {Offer::Kind::kWaitForStorage};
      case Move::kNoRoom:
        return being_freed_ > Bytes{}
                   ? Offer{Offer::Kind::kWait}
                   : Offer{.kind = Offer::Kind::kNoRoom, .reason = why_no_room(*ring, size)};
      case Move::kTake:
        break;
    }
    RingEntry& entry = ring->entries[move.index];
    if (entry.capacity >= size && (!entry.save || entry.save->loan_count == 0)) {
      vacate(*ring, entry);
      entry.is_filling = true;
      entry.slot->set_stamp(0);
      ring->growth_failure.reset();
      return {Offer::Kind::kSlot, entry.slot};
    }
    // The slot is too small, or a restore has borrowed it. A borrower keeps its own mapping, so the
    // slot can be replaced without waiting for it.
    ring->times_outgrown += entry.save && entry.capacity < size ? 1 : 0;
    drop(*ring, entry.id);
  }
}

Result<std::shared_ptr<const Slot>> SlotPool::acquire_for_replica(const Ring& ring, Bytes size) {
  if (ring->growth_failure) {
    return *std::exchange(ring->growth_failure, std::nullopt);
  }
  const auto age = [](const RingEntry& entry) {
    return entry.save ? entry.save->info.saved_at : 0;
  };
  while (std::ranges::all_of(ring->entries,
                             [](const RingEntry& entry) { return entry.slot != nullptr; })) {
    const auto oldest = std::ranges::min_element(ring->entries, {}, age);
    const bool wants_another =
        ring->entries.empty() || (oldest->save && ring->entries.size() < kReplicaSlots);
    const auto room = wants_another && size <= budget_
                          ? find_room(*ring, capacity_for(size), Need::kAheadOfUse)
                          : std::nullopt;
    if (room) {
      grow(ring, capacity_for(size), *room);
    } else if (ring->entries.empty()) {
      return fail(Code::kOutOfMemory, "the peer has no room for a replica: {}",
                  why_no_room(*ring, size));
    } else if (oldest->save && oldest->save->is_busy()) {
      break;
    } else if (oldest->capacity >= size && (!oldest->save || oldest->save->loan_count == 0)) {
      vacate(*ring, *oldest);
      return oldest->slot;
    } else {
      drop(*ring, oldest->id);
    }
  }
  return nullptr;
}

void SlotPool::reserve(const Ring& ring, Bytes size, size_t limit) {
  if (size > budget_) {
    return;
  }
  drop_if(*ring, [&](const RingEntry& entry) {
    return !entry.is_busy() && entry.capacity < size && !entry.save;
  });
  const Bytes capacity = capacity_for(size);
  while (ring->entries.size() < limit) {
    const auto room = find_room(*ring, capacity, Need::kAheadOfUse);
    if (!room) {
      break;
    }
    grow(ring, capacity, *room);
  }
}

void SlotPool::grow(const Ring& ring, Bytes capacity, const std::vector<Victim>& victims) {
  for (const Victim& victim : victims) {
    drop(*victim.ring, victim.id);
  }
  const uint64_t id = random_u64();
  ring->entries.push_back({id, capacity});
  make_when_freed(ring, id, capacity);
}

// The new slot may need the memory of slots that are still being freed, so wait for those first.
void SlotPool::make_when_freed(const Ring& ring, uint64_t id, Bytes capacity) {
  if (being_freed_ > Bytes{}) {
    context_.slots_changed.await([=, this] { make_when_freed(ring, id, capacity); });
    return;
  }
  context_.allocators.submit(
      [this, &loop = context_.loop, ring, id, capacity, node = ring->memory_node] {
        const auto make = [&] { return make_slot(id, capacity, node); };
        const auto take = [this, ring, id, slot = catching(make)] {
          if (RingEntry* entry = ring->find(id); entry != nullptr && slot) {
            entry->slot = *slot;
            context_.metrics.slots_made.Increment();
            publish_gauges();
          } else if (entry != nullptr) {
            log::warning("cannot make a slot: {}", slot.error().message);
            ring->growth_failure = slot.error();
            drop(*ring, id);
          }
          context_.slots_changed.notify();
        };
        retry_on_exhaustion([&] { loop.post(take); });
      });
}

RingEntry& SlotPool::adopt(SlotRing& ring, std::shared_ptr<const Slot> slot) {
  ring.entries.push_back({slot->id, slot->memory.size(), std::move(slot)});
  publish_gauges();
  return ring.entries.back();
}

RingEntry* SlotPool::move_into(SlotRing& ring, uint64_t id) {
  for (const Ring& other : rings_) {
    const auto entry = std::ranges::find(other->entries, id, &RingEntry::id);
    if (other->holder == Holder::kNobody && entry != other->entries.end() && entry->slot) {
      ring.entries.push_back(std::move(*entry));
      other->entries.erase(entry);
      publish_gauges();
    }
  }
  return ring.find(id);
}

void SlotPool::drop(SlotRing& ring, uint64_t id) {
  drop_if(ring, [id](const RingEntry& entry) { return entry.id == id; });
}

void SlotPool::drop_if(SlotRing& ring, const std::function<bool(const RingEntry&)>& should_drop) {
  // Choose them all first, since dropping one changes what it costs to lose the others.
  std::vector<uint64_t> ids;
  for (const RingEntry& entry : ring.entries) {
    if (should_drop(entry)) {
      ids.push_back(entry.id);
    }
  }
  for (const uint64_t id : ids) {
    RingEntry& entry = *ring.find(id);
    // A slot that is being filled keeps its pages. Its trainer may only have lost its connection,
    // and will then submit the slot again.
    if (entry.slot && !entry.is_filling) {
      if (!entry.save || entry.save->state() != State::kCommitted) {
        // Clear the stamp, so that the client does not take the emptied slot for its save.
        entry.slot->set_stamp(0);
      }
      free_when_unused(entry.slot);
    }
    vacate(ring, entry);
    context_.descriptor_store.forget(id);
    // Free it off the loop, since freeing gigabytes would delay every other rank's save.
    being_freed_ += entry.capacity;
    context_.allocators.submit([this, &loop = context_.loop, slot = std::move(entry.slot),
                                size = entry.capacity]() mutable {
      slot = nullptr;
      retry_on_exhaustion([&] {
        loop.post([this, size] {
          being_freed_ -= size;
          context_.slots_changed.notify();
        });
      });
    });
    std::erase_if(ring.entries, [id](const RingEntry& other) { return other.id == id; });
  }
  if (!ids.empty()) {
    publish_gauges();
  }
}

void SlotPool::orphan(SlotRing& ring) {
  ring.holder = Holder::kNobody;
  ring.idle_since = context_.clock.now();
  // A restart never reads a lone file from memory, so such a ring is not worth keeping.
  const StagedSave* const newest = ring.newest();
  ring.is_unwanted =
      ring.is_unwanted || newest == nullptr || newest->destination.as<FileDestination>() != nullptr;
  drop_if(ring, [&](const RingEntry& entry) {
    const bool is_needed = (entry.save && entry.save->is_busy()) || ring.is_only_copy(entry);
    return entry.is_filling || (ring.is_unwanted && !is_needed);
  });
  publish_gauges();
}

void SlotPool::reclaim(Duration lifetime) {
  std::vector<SlotRing*> idle;
  for (const Ring& ring : rings_) {
    if (ring->holder != Holder::kSession) {
      idle.push_back(ring.get());
    }
  }
  std::ranges::sort(idle, std::greater(), &SlotRing::idle_since);
  for (size_t orphans = 0; SlotRing * ring : idle) {
    orphans += ring->holder == Holder::kNobody ? 1 : 0;
    if (ring->is_unwanted || has_succeeded(*ring) ||
        context_.clock.now() - ring->idle_since >= lifetime ||
        (ring->holder == Holder::kNobody && orphans > kMaxOrphanedRings)) {
      drop_if(*ring, [&](const RingEntry& entry) {
        return !entry.is_busy() && !ring->is_only_copy(entry);
      });
    }
  }
  std::erase_if(rings_,
                [](const Ring& ring) { return ring->entries.empty() && ring.use_count() == 1; });
  relieve_pressure();
}

void SlotPool::find_deleted_directories() {
  for (const Ring& ring : rings_) {
    const StagedSave* const save = ring->newest();
    // If something else refers to the ring, that may be the previous check, stuck on a volume that
    // hangs. Do not pile more checks on it.
    if (ring->holder != Holder::kNobody || save == nullptr || ring.use_count() > 1) {
      continue;
    }
    context_.queues.submit(QueueName::unique(), [&loop = context_.loop, ring,
                                                 destination = save->destination] {
      loop.post([ring, is_deleted = destination.store().is_deleted()] {
        ring->is_unwanted = ring->is_unwanted || (is_deleted && ring->holder == Holder::kNobody);
      });
    });
  }
}

void SlotPool::relieve_pressure() {
  if (used() == Bytes{} || being_freed_ > Bytes{}) {
    return;
  }
  const Bytes margin = safety_margin();
  const Bytes free = free_memory();
  if (free >= Bytes{margin.count / 2}) {
    return;
  }
  for (const Victim& victim : spare_slots(nullptr, Need::kFirstSlot)) {
    if (free + being_freed_ < margin) {
      log::warning("freeing a slot of {}, since only {} of memory is free", victim.capacity, free);
      drop(*victim.ring, victim.id);
    }
  }
}

std::vector<std::shared_ptr<StagedSave>> SlotPool::unwritten() const {
  std::vector<std::shared_ptr<StagedSave>> saves;
  for (const Ring& ring : rings_) {
    for (const RingEntry& entry : ring->entries) {
      if (!entry.save || !entry.save->is_due) {
        continue;
      }
      const bool failed_unreported =
          ring->holder == Holder::kSession && entry.save->state() == State::kFailed &&
          !entry.save->was_reported && ring->newest() == entry.save.get();
      if (ring->is_only_copy(entry) || failed_unreported) {
        saves.push_back(entry.save);
      }
    }
  }
  return saves;
}

void SlotPool::publish_gauges() {
  double locked = 0;
  double unlocked = 0;
  double orphaned = 0;
  double replicas = 0;
  for (const Ring& ring : rings_) {
    for (const RingEntry& entry : ring->entries) {
      const double size = entry.slot ? static_cast<double>(entry.capacity.count) : 0;
      (entry.slot && entry.slot->lock_refusal.empty() ? locked : unlocked) += size;
      orphaned += ring->holder == Holder::kNobody ? size : 0;
      replicas += ring->holder == Holder::kOtherHost ? size : 0;
    }
  }
  StagerMetrics& metrics = context_.metrics;
  metrics.locked_bytes.Set(locked);
  metrics.unlocked_bytes.Set(unlocked);
  metrics.orphaned_bytes.Set(orphaned);
  metrics.replica_bytes.Set(replicas);
  metrics.budget_bytes.Set(static_cast<double>(budget_.count));
}

}  // namespace stoker::checkpoint
