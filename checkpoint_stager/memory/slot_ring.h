#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "checkpoint_stager/save/staged_save.h"

namespace stoker::checkpoint {

/// One slot of a ring, and what it is used for.
struct RingEntry {
  uint64_t id = 0;
  Bytes capacity;
  std::shared_ptr<const Slot> slot = {};  ///< Null while it is being made.
  std::shared_ptr<StagedSave> save = {};
  bool is_filling = false;  ///< The trainer is copying into it.

  [[nodiscard]] bool is_busy() const { return !slot || is_filling || (save && save->is_busy()); }
};

/// The slots of one rank. They outlive their trainer and pass to its successor. This class decides
/// which to give up next, so that a kill in mid-copy costs nothing. Not thread-safe.
struct SlotRing {
  /// What is lost by overwriting a place.
  enum class OverwriteCost : uint8_t {
    kEmpty,
    kSpare,       ///< A newer save or storage makes it needless.
    kUnproven,    ///< It is in memory only, and other ranks may have nothing newer.
    kReplicated,  ///< It is on its way to the peer, or the last there, which others may need.
    kEssential,   ///< It is the newest, the newest that every rank has, or an unwritten milestone.
  };

  struct Move {
    enum class Kind : uint8_t {
      kTake,
      kGrow,
      kFlush,  ///< Write the place's save to storage, so that it can be taken.
      kWait,
      kWaitForStorage,
      kNoRoom,
    };
    Kind kind = Kind::kNoRoom;
    size_t index = 0;
  };

  enum class Holder : uint8_t {
    kSession,
    kNobody,     ///< Its job has gone, and it is kept for a restart.
    kOtherHost,  ///< It holds replicas.
  };

  [[nodiscard]] OverwriteCost overwrite_cost(const RingEntry& entry) const;
  /// Whether freeing the place would lose a step that storage lacks and nothing has replaced.
  [[nodiscard]] bool is_only_copy(const RingEntry& entry) const;
  /// The next thing to do for a save of `size`, in a ring that should have `limit` places at most.
  /// `can_grow` is asked only if that matters.
  [[nodiscard]] Move next_move(Bytes size, size_t limit,
                               const std::function<bool()>& can_grow) const;
  RingEntry* find(uint64_t id);
  /// Null if it holds no save.
  [[nodiscard]] const StagedSave* newest() const;
  /// Brings `committed_at` up to date.
  void note_commits();

  std::vector<RingEntry> entries;
  uint32_t rank = 0;
  Holder holder = Holder::kSession;
  /// When its job went, or its host was last heard from.
  Instant idle_since;
  /// A restart will not come, since its job succeeded or its directory was deleted.
  bool is_unwanted = false;
  Fd success_pipe;
  /// How much more memory its trainer has held than it holds now.
  Bytes below_peak;
  std::optional<Error> growth_failure;
  /// When the newest of its saves that are known to be in storage, and at the peer, were saved.
  uint64_t committed_at = 0;
  uint64_t replicated_at = 0;
  /// What the peer knows its replicas by. It outlasts the saves, since a ring with one slot has
  /// none while that is being filled.
  struct {
    Path path;
    std::string directory_id;
  } replicated_as;
};

}  // namespace stoker::checkpoint
