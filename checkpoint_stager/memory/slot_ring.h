#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "checkpoint_stager/save/staged_save.h"

namespace stoker::checkpoint {

/// One slot of a ring, and the save that it holds.
struct RingEntry {
  uint64_t id = 0;  ///< The slot's id, which is chosen before the slot is made.
  Bytes capacity;
  std::shared_ptr<const Slot> slot = {};  ///< Null while it is being made.
  std::shared_ptr<StagedSave> save = {};  ///< Null if the slot holds no sealed save.
  bool is_filling = false;                ///< The trainer is copying into it.

  /// Whether the slot is being made, filled, scanned or written, so that it cannot be reused now.
  [[nodiscard]] bool is_busy() const { return !slot || is_filling || (save && save->is_busy()); }
};

/// The slots of one rank. They outlive their trainer, and pass to its restart. The ring decides
/// which slot the next save overwrites, so that a trainer killed in mid-copy loses as little as
/// possible. `SlotPool` carries out those decisions, and makes and frees the memory. Not
/// thread-safe.
struct SlotRing {
  /// What would be lost by overwriting an entry's slot, from least to most.
  enum class OverwriteCost : uint8_t {
    kEmpty,     ///< It holds no save.
    kSpare,     ///< Its save is superseded by a newer one, or is a lone file that has ended.
    kUnproven,  ///< There is a newer save here, but other ranks may not have sealed that one.
    /// Its save is on its way to the peer, or is the newest there. If another node is lost, a
    /// restore may need this rank's part of that same save.
    kReplicated,
    /// Its save is the newest, or the newest that every rank has sealed, or one that `keep_every`
    /// or `keep_best` keeps and that is not written yet.
    kEssential,
  };

  /// What to do next to get a slot for a save.
  struct Move {
    enum class Kind : uint8_t {
      kTake,            ///< Overwrite the entry at `index`.
      kGrow,            ///< Make another slot.
      kFlush,           ///< Write the save at `index` to storage, so that its slot can be taken.
      kWait,            ///< A slot is busy, so ask again when the slots have changed.
      kWaitForStorage,  ///< Likewise, but the wait is only for writes to storage.
      kNoRoom,          ///< The ring has no slot, and cannot get one.
    };
    Kind kind = Kind::kNoRoom;
    size_t index = 0;
  };

  /// Whom the ring serves.
  enum class Holder : uint8_t {
    kSession,    ///< A rank that is connected to this stager.
    kNobody,     ///< Its job has gone, and it is kept for a restart.
    kOtherHost,  ///< It holds replicas of a rank on another host.
  };

  [[nodiscard]] OverwriteCost overwrite_cost(const RingEntry& entry) const;
  /// Whether freeing the slot would lose a step that storage lacks and nothing has replaced.
  [[nodiscard]] bool is_only_copy(const RingEntry& entry) const;
  /// Decides how to get a slot for a save of `size`, in a ring that should have at most `limit`
  /// slots. It may exceed that by one to spare a save that is still needed. `can_grow` says whether
  /// there is memory for another slot, and is called only if that matters.
  [[nodiscard]] Move next_move(Bytes size, size_t limit,
                               const std::function<bool()>& can_grow) const;
  /// Returns null if there is no such slot. The pointer is valid until `entries` changes.
  RingEntry* find(uint64_t id);
  /// Returns the most recent save, or null if the ring holds none.
  [[nodiscard]] const StagedSave* newest() const;
  /// Brings `committed_at` up to date.
  void note_commits();

  std::vector<RingEntry> entries;
  job::JobLabel job;
  uint32_t rank = 0;
  Holder holder = Holder::kSession;
  /// When its job went, or its host was last heard from.
  Instant idle_since;
  /// A restart will not come, since its job succeeded or its directory was deleted.
  bool is_unwanted = false;
  /// Becomes readable if the trainer exits with 0 after it has closed for a restart.
  Fd success_pipe;
  /// How far its trainer's memory is below its peak. The pool leaves that much free.
  Bytes below_peak;
  int32_t memory_node = -1;  ///< The NUMA node that its new slots should be on, or -1 for any.
  /// How many slots that had held one of its saves have been too small for a later one.
  uint32_t times_outgrown = 0;
  std::optional<Error> growth_failure;  ///< Why the last new slot could not be made.
  /// The `saved_at` of its newest save that is known to be in storage, and of its newest at the
  /// peer.
  uint64_t committed_at = 0;
  uint64_t replicated_at = 0;
  /// The name by which the peer knows this ring's replicas. It is kept apart from the saves, since
  /// a ring with one slot holds no save while that slot is being filled.
  struct {
    Path path;
    std::string directory_id;
  } replicated_as;
};

}  // namespace stoker::checkpoint
