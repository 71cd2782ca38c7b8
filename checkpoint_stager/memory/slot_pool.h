#pragma once

#include <list>
#include <memory>
#include <string>

#include "checkpoint_stager/memory/slot_ring.h"

namespace stoker::checkpoint {

/// Owns every ring of slots, and keeps their total within the memory budget and within what the
/// host and the cgroup can spare. It never frees the only copy of a step to make room. Slots are
/// made and freed in the background, and `StagerContext::slots_changed` fires when that is done.
/// Use it only on the loop's thread.
class SlotPool {
 public:
  using Ring = std::shared_ptr<SlotRing>;

  explicit SlotPool(StagerContext& context) : context_(context) {}

  /// Sets the limit on all slots together. Lowering it frees nothing at once, but the slots beyond
  /// it are not made again.
  void set_budget(Bytes budget);
  /// Adds an empty ring. The pool keeps it while it has slots, or while anything else refers to it.
  Ring add_ring(const WriterOptions& writer, SlotRing::Holder holder);
  [[nodiscard]] const std::list<Ring>& rings() const { return rings_; }
  /// Moves into `ring` the slots that dead jobs left for its rank in that directory.
  void inherit(SlotRing& ring, const std::string& directory_identity);

  /// The answer of `acquire`.
  struct Offer {
    enum class Kind : uint8_t {
      kSlot,            ///< `slot` is the caller's, and is marked as being filled.
      kFlushFirst,      ///< `save` must go to storage before its slot can be reused.
      kWait,            ///< Ask again when the slots have changed.
      kWaitForStorage,  ///< Likewise, but the wait is only for writes to storage.
      kNoRoom,          ///< There will be no slot, and `reason` says why.
    };
    Kind kind = Kind::kWait;
    std::shared_ptr<const Slot> slot = {};
    std::shared_ptr<StagedSave> save = {};
    std::string reason = {};
  };
  /// Finds a slot for a save of `size`, in a ring that should have `limit` slots at most.
  Offer acquire(const Ring& ring, Bytes size, size_t limit);
  /// Finds a slot for a replica, using only memory that no trainer here needs. It returns null if
  /// the caller should ask again later, because a slot is being made or written to storage. It
  /// fails with `OutOfMemory` if there is no room.
  Result<std::shared_ptr<const Slot>> acquire_for_replica(const Ring& ring, Bytes size);
  /// Starts making slots of `size` until the ring has `limit`, for as long as there is ample room.
  void reserve(const Ring& ring, Bytes size, size_t limit);
  /// Adds an earlier stager's slot to the ring. The budget is not checked, since the memory is in
  /// use already.
  RingEntry& adopt(SlotRing& ring, std::shared_ptr<const Slot> slot);
  /// Moves the slot with that id into `ring`, if an orphaned ring has it. Returns its entry in
  /// `ring`, or null if there is none.
  RingEntry* move_into(SlotRing& ring, uint64_t id);

  /// Frees the slots that `should_drop` picks. A write or a read that is using one keeps its memory
  /// until it ends.
  void drop_if(SlotRing& ring, const std::function<bool(const RingEntry&)>& should_drop);
  /// Marks the ring as one whose job has gone. Its slots are kept for a restart, except one that
  /// was being filled. If no restart will want them, only those that storage still needs are kept.
  void orphan(SlotRing& ring);
  /// Frees the spare slots of rings that no restart will want, or that have been idle for
  /// `lifetime`. If memory is running out, it frees live rings' spare slots too. Call it often.
  void reclaim(Duration lifetime);
  /// Checks in the background whether dead jobs' directories have been deleted. If one has, no
  /// restart will come, and `reclaim` frees that job's slots.
  void find_deleted_directories();
  /// Returns the saves that are meant for storage, and would be lost unreported if this process
  /// ended now.
  [[nodiscard]] std::vector<std::shared_ptr<StagedSave>> unwritten() const;

 private:
  /// Why a ring wants a new slot, from the least pressing reason to the most.
  enum class Need : uint8_t { kAheadOfUse, kAnotherSlot, kFirstSlot };
  /// A slot that could be freed to make room.
  struct Victim {
    SlotRing* ring;
    uint64_t id;
    Bytes capacity;
  };

  [[nodiscard]] Bytes used() const;
  [[nodiscard]] Bytes capacity_for(Bytes size, uint32_t times_outgrown = 0) const;
  /// Returns how much memory would have to be freed before a slot of `capacity` could be made.
  [[nodiscard]] Bytes shortfall(Bytes capacity, Need need) const;
  [[nodiscard]] std::vector<Victim> spare_slots(const SlotRing* requester, Need need) const;
  /// Returns the slots to free for a new one, or nothing if freeing all that may go is not enough.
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
  Bytes being_freed_;  ///< The size of dropped slots whose pages have yet to be given back.
  std::list<Ring> rings_;
};

}  // namespace stoker::checkpoint
