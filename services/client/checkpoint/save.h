#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>

#include "services/client/checkpoint/part_sender.h"
#include "services/client/checkpoint/writer.h"

namespace stoker::checkpoint {

/// How a tensor that is not dense lies in memory. Strides are in elements.
struct StridedSource {
  Shape sizes;
  Shape strides;
  uint32_t element_size;
};

/// One save of one rank, as `Writer::begin` returns it. Unless it was skipped, the caller goes on
/// in one of two ways:
/// - If it has a slot, copy the tensors in, by `copy` or directly, and then call `seal`.
/// - If it has none, call `write_through`.
///
/// After that it is a handle to wait on. Thread-safe. Destroying it before then aborts the save.
class Save {
 public:
  Save(const Save&) = delete;
  Save& operator=(const Save&) = delete;
  ~Save();

  [[nodiscard]] int64_t step() const { return name_.step; }
  /// Returns the state as last heard from the stager, without asking again.
  [[nodiscard]] SaveState state() const { return writer_->tracker_.state(*entry_); }
  /// Returns the slot to fill. It is null if the save has none, or is no longer being filled.
  [[nodiscard]] std::shared_ptr<const Slot> slot() const { return writer_->tracker_.slot(*entry_); }

  /// Copies tensors into the slot. `sources` has the address of each of the plan's tensors, or null
  /// for one that the caller puts in place itself. Those that are not dense are also in `strided`,
  /// by position. What this copies is checksummed, so nothing else may then write over it. If
  /// `threads` is 0, it picks a number.
  Status copy(std::span<const std::byte* const> sources, unsigned threads,
              const std::map<size_t, StridedSource>& strided = {}) const;
  /// Hands the filled slot to the stager. Once this succeeds, the save outlives this process.
  Status seal();
  /// Sends the tensors straight to storage, and returns once this rank's part is durable.
  Status write_through(const TensorSource& tensors);
  /// Gives up a save that is still being filled, which makes it fail on the other ranks too.
  void abort(const std::string& reason);

  /// Returns the CRC-32 of a plain file, once `seal` or `write_through` has succeeded.
  [[nodiscard]] uint32_t file_crc() const { return file_crc_; }

  /// Asks the stager whether the save is durable, skipped or failed. It does not wait for that.
  Result<bool> done();
  /// Waits until the whole save is committed, and otherwise returns why it was not. A step that was
  /// in memory only is sent to storage first. If the deadline passes first, this fails with
  /// `Timeout` and the save stays pending.
  Status wait(Deadline deadline);

 private:
  friend class Writer;

  Save(std::shared_ptr<Writer> writer, uint64_t sequence, int64_t step);
  [[nodiscard]] std::string label() const;
  /// Updates the tracker from the stager, after waiting for the save `until` unless that is 0.
  Status fetch_outcomes(uint64_t until, Deadline deadline);

  std::shared_ptr<Writer> writer_;
  std::shared_ptr<SaveTracker::Entry> entry_ = std::make_shared<SaveTracker::Entry>();
  Submission name_;                 ///< Names the save, by its sequence, step and target alone.
  std::weak_ptr<const Plan> plan_;  ///< The tracker keeps it alive until the save ends.
  std::vector<std::string> tail_;   ///< The values and the structure, if there is no slot.
  uint64_t granted_in_ = 0;         ///< The stager session that granted the slot.
  Bytes reserve_after_seal_;        ///< If not 0, the size of slots to have made after sealing.
  std::atomic<uint32_t> file_crc_ = 0;
};

}  // namespace stoker::checkpoint
