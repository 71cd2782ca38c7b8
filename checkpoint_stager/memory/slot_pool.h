#pragma once

#include <list>
#include <memory>
#include <string>

#include "checkpoint_stager/memory/slot_ring.h"

namespace stoker::checkpoint {

/// Every ring, within the memory budget and within what the host and the cgroup can spare. It never
/// frees the only copy of a step. For the loop's thread only.
class SlotPool {
 public:
  using Ring = std::shared_ptr<SlotRing>;

  explicit SlotPool(StagerContext& context) : context_(context) {}

  /// Slots beyond a lowered budget go as they are replaced.
  void set_budget(Bytes budget);
  /// It lasts while it has slots, or something else holds it.
  Ring add_ring(uint32_t rank, SlotRing::Holder holder);
  [[nodiscard]] const std::list<Ring>& rings() const { return rings_; }
  /// Moves into `ring` the slots that dead jobs left for its rank in the directory with that key.
  void inherit(SlotRing& ring, const std::string& directory_identity);

  struct Offer {
    enum class Kind : uint8_t {
      kSlot,            ///< `slot` is now being filled.
      kFlushFirst,      ///< `save` must go to storage before its slot can be had.
      kWait,            ///< Ask again when the slots have changed.
      kWaitForStorage,  ///< The same, and only storage is to blame.
      kNoRoom,          ///< `reason` says why.
    };
    Kind kind = Kind::kWait;
    std::shared_ptr<const Slot> slot = {};
    std::shared_ptr<StagedSave> save = {};
    std::string reason = {};
  };
  /// Finds a slot for a save of `size`, in a ring that should have `limit` slots at most.
  Offer acquire(const Ring& ring, Bytes size, size_t limit);
  /// The same for a replica, from memory that no trainer here needs. Null while a slot is being
  /// made or written out.
  Result<std::shared_ptr<const Slot>> acquire_for_replica(const Ring& ring, Bytes size);
  /// Brings the ring up to `limit` slots of `size`, as far as there is plenty of room.
  void reserve(const Ring& ring, Bytes size, size_t limit);
  /// Takes in an earlier stager's slot, whatever the budget: the memory exists already.
  RingEntry& adopt(SlotRing& ring, std::shared_ptr<const Slot> slot);
  /// Moves the slot with that id into `ring`, from whichever ring has it. Null if none does.
  RingEntry* move_into(SlotRing& ring, uint64_t id);

  /// Frees those slots. Work that is under way on one runs to its end first.
  void drop_if(SlotRing& ring, const std::function<bool(const RingEntry&)>& should_drop);
  /// Keeps the ring's saves for a restart, and frees the rest.
  void orphan(SlotRing& ring);
  /// Frees the rings that no restart will want, and those that have been idle for `lifetime`. If
  /// memory is running out, it also frees every slot that can be spared. Call it often.
  void reclaim(Duration lifetime);
  /// Starts looking, in the background, for dead jobs' directories that have been deleted.
  void find_deleted_directories();
  /// The saves that would be lost with this process, with no job having been told.
  [[nodiscard]] std::vector<std::shared_ptr<StagedSave>> unwritten() const;

 private:
  /// How much a ring's wish for memory counts.
  enum class Need : uint8_t { kAheadOfUse, kAnotherSlot, kFirstSlot };
  struct Victim {
    SlotRing* ring;
    uint64_t id;
    Bytes capacity;
  };

  [[nodiscard]] Bytes used() const;
  [[nodiscard]] Bytes capacity_for(Bytes size) const;
  [[nodiscard]] Bytes shortfall(Bytes capacity, Need need) const;
  [[nodiscard]] std::vector<Victim> spare_slots(const SlotRing* requester, Need need) const;
  [[nodiscard]] std::optional<std::vector<Victim>> find_room(const SlotRing& requester,
                                                             Bytes capacity, Need need) const;
  [[nodiscard]] std::string why_no_room(SlotRing& ring, Bytes size) const;
  void grow(const Ring& ring, Bytes capacity, const std::vector<Victim>& victims);
  void make_when_freed(const Ring& ring, uint64_t id, Bytes capacity);
  void drop(SlotRing& ring, uint64_t id);
  void relieve_pressure();
  void publish_gauges();

  StagerContext& context_;
  Bytes budget_;
  Bytes being_freed_;
  std::list<Ring> rings_;
};

}  // namespace stoker::checkpoint
