#pragma once

#include <map>

#include "checkpoint_stager/handover/descriptor_store.h"
#include "checkpoint_stager/memory/slot_pool.h"
#include "checkpoint_stager/save/attempt_table.h"

namespace stoker::checkpoint {

/// Resumes the saves that an earlier stager left in the descriptor store, which the constructor
/// reads. Saves that were on their way to storage are written at once. A trainer's newest save is
/// written when that trainer dies, even if it never connects to this stager, so the object must
/// live as long as the stager does. Use it only on the loop's thread.
class Takeover {
 public:
  Takeover(StagerContext& context, SlotPool& pool, AttemptTable& attempts);

 private:
  Status adopt_save(DescriptorStore::Kept& kept, const WriterOptions& writer, Attempt& attempt);
  void flush_at_death(pid_t trainer, const std::shared_ptr<Attempt>& attempt);

  StagerContext& context_;
  SlotPool& pool_;
  /// The rings made so far, by directory identity and rank. It is used only during construction.
  std::map<std::pair<std::string, uint32_t>, SlotPool::Ring> rings_;
  std::map<int, Fd> trainers_;  ///< The pidfds of the trainers being watched, by number.
};

}  // namespace stoker::checkpoint
