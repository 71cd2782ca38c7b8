#pragma once

#include <map>

#include "checkpoint_stager/handover/descriptor_store.h"
#include "checkpoint_stager/memory/slot_pool.h"
#include "checkpoint_stager/save/attempt_table.h"

namespace stoker::checkpoint {

/// Takes up the saves that an earlier stager left in the descriptor store. Those that were on their
/// way to storage go on, and a trainer's newest follows once that trainer has died, whether or not
/// it has spoken to this stager. For the loop's thread only.
class Takeover {
 public:
  Takeover(StagerContext& context, SlotPool& pool, AttemptTable& attempts);

 private:
  Status adopt_save(DescriptorStore::Kept& kept, Attempt& attempt);
  void flush_at_death(pid_t trainer, const std::shared_ptr<Attempt>& attempt);

  StagerContext& context_;
  SlotPool& pool_;
  /// By directory key and rank. It is in use only during construction.
  std::map<std::pair<std::string, uint32_t>, SlotPool::Ring> rings_;
  std::map<int, Fd> trainers_;
};

}  // namespace stoker::checkpoint
