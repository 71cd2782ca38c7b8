#pragma once

#include <memory>
#include <span>
#include <string>

#include "services/client/checkpoint/part_sender.h"
#include "services/client/checkpoint/writer.h"

namespace stoker::checkpoint {

/// One save of one rank: first a slot to fill and seal, then a handle to wait on. One that is being
/// filled and has no slot takes `write_through` instead. Thread-safe. Destroying it unsealed aborts
/// it.
class Save {
 public:
  Save(const Save&) = delete;
  Save& operator=(const Save&) = delete;
  ~Save();

  [[nodiscard]] int64_t step() const { return name_.step; }
  /// As last heard from the stager.
  [[nodiscard]] SaveState state() const { return writer_->tracker_.state(*entry_); }
  /// Null unless it is being filled, and memory was found for it.
  [[nodiscard]] std::shared_ptr<const Slot> slot() const { return writer_->tracker_.slot(*entry_); }

  /// `sources` has the dense bytes of each of the plan's tensors; a null one is left as it is.
  /// What this copies is checksummed, so nothing else may then write over it.
  Status copy(std::span<const std::byte* const> sources, unsigned threads) const;
  /// On success the save survives this process.
  Status seal();
  /// Sends the tensors straight to storage, and returns once this rank's part is durable.
  Status write_through(const TensorSource& tensors);
  void abort(const std::string& reason);

  /// Whether it is durable, skipped or failed. Asks the stager, and does not wait.
  Result<bool> done();
  /// Until every rank's part is committed. A memory-only step is sent to storage.
  Status wait(Deadline deadline);

 private:
  friend class Writer;

  Save(std::shared_ptr<Writer> writer, uint64_t sequence, int64_t step);
  [[nodiscard]] std::string label() const;
  Status fetch_outcomes(uint64_t until, Deadline deadline);

  std::shared_ptr<Writer> writer_;
  std::shared_ptr<SaveTracker::Entry> entry_ = std::make_shared<SaveTracker::Entry>();
  Submission name_;                 ///< Only its sequence, step and target.
  std::weak_ptr<const Plan> plan_;  ///< The ledger keeps it until the save ends.
  std::vector<std::string> tail_;   ///< The values and the structure, if there is no slot.
  uint64_t granted_in_ = 0;
  Bytes reserve_after_seal_;
};

}  // namespace stoker::checkpoint
