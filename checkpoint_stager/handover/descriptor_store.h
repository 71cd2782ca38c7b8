#pragma once

#include <map>
#include <vector>

#include "checkpoint_stager/save/staged_save.h"
#include "services/schema/stager.capnp.h"

namespace stoker::checkpoint {

/// Leaves sealed slots with systemd's file descriptor store, which hands them to the stager that it
/// starts after a crash or a restart. With each slot go the descriptor of its job's directory and a
/// record of its save. The record is valid only while the slot has that save's stamp. Without
/// systemd, this class does nothing. Use it only on the loop's thread.
class DescriptorStore {
 public:
  /// One slot that an earlier stager left.
  struct Kept {
    uint64_t slot = 0;  ///< The slot's id.
    Fd memory;
    rpc::Incoming<schema::StagerSnapshot> snapshot;
    std::shared_ptr<const Fd> directory;  ///< Null for an object store.
  };

  /// Returns what an earlier stager left, oldest first. The slots stay in the store until `forget`.
  /// Call it once, at the start, since `keep` does nothing before then.
  std::vector<Kept> open();

  /// Stores the slot of `save`, which must have one, and replaces any earlier record of that slot.
  /// `is_due` says whether the save is meant for storage. A failure is only logged.
  void keep(const StagedSave& save, const WriterOptions& writer, pid_t trainer, bool is_due);
  /// Removes the slot with that id from the store, if it is there.
  void forget(uint64_t slot);

 private:
  [[nodiscard]] bool has_directory(const std::string& identity) const;
  void release_directory(const std::string& identity);

  bool is_open_ = false;
  /// The identity of each kept slot's directory, by slot id. Slots share one stored descriptor of a
  /// directory, since systemd would drop a second copy as a duplicate.
  std::map<uint64_t, std::string> slots_;
};

}  // namespace stoker::checkpoint
