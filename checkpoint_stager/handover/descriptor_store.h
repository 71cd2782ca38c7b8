#pragma once

#include <map>
#include <vector>

#include "checkpoint_stager/save/staged_save.h"
#include "services/schema/stager.capnp.h"

namespace stoker::checkpoint {

/// Leaves sealed slots with systemd's descriptor store, which hands them to the stager that it
/// starts after a crash or a restart. With each go its job's directory and a record of its save,
/// which holds only while the slot has that save's stamp. Without systemd it does nothing. For the
/// loop's thread only.
class DescriptorStore {
 public:
  struct Kept {
    uint64_t slot = 0;
    Fd memory;
    rpc::Incoming<schema::StagerSnapshot> snapshot;
    std::shared_ptr<const Fd> directory;  ///< Null for an object store.
  };

  /// Returns what an earlier stager left, oldest first. That stays in the store until `forget`.
  std::vector<Kept> open();

  void keep(const StagedSave& save, const WriterOptions& writer, pid_t trainer, bool is_due);
  void forget(uint64_t slot);

 private:
  [[nodiscard]] bool has_directory(const std::string& identity) const;
  void release_directory(const std::string& identity);

  bool is_open_ = false;
  /// The key of each kept slot's directory. Slots share a directory's descriptor, since systemd
  /// takes a second copy of one for the first.
  std::map<uint64_t, std::string> slots_;
};

}  // namespace stoker::checkpoint
