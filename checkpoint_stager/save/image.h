#pragma once

#include <atomic>
#include <memory>

#include "services/contracts/checkpoint/manifest.h"
#include "services/contracts/checkpoint/slot.h"

namespace stoker::checkpoint {

/// A sealed slot, as it becomes a file. The client has put the payloads in place. `frame_and_scan`
/// frames them, which is to fill in what lies between them and checksum what the client has not,
/// while a writer follows behind. It then looks for NaNs. Thread-safe.
class Image {
 public:
  /// Fails unless the file fits the slot.
  static Result<std::shared_ptr<Image>> make(std::shared_ptr<const Slot> slot,
                                             std::shared_ptr<const Plan> plan, TailSizes sizes,
                                             Checksums checksums);

  /// Call it once. It is slow.
  void frame_and_scan(bool looks_for_nans);
  [[nodiscard]] bool is_scanned() const { return progress_ == kScanned; }
  /// Waits until the first `size` bytes are final.
  void await(uint64_t size) const;
  /// Waits for the framing, which can fail only for want of memory.
  [[nodiscard]] Status framing_outcome() const;
  /// Waits for `frame_and_scan`.
  [[nodiscard]] Result<std::string> index(const SaveInfo& save, uint32_t rank) const;

  [[nodiscard]] const Slot& slot() const { return *slot_; }
  [[nodiscard]] Bytes size() const { return size_; }
  [[nodiscard]] ByteView bytes() const { return slot_->memory.bytes().first(size_.count); }
  [[nodiscard]] const Plan& plan() const { return *plan_; }
  [[nodiscard]] const TailSizes& sizes() const { return sizes_; }
  /// Those that the client gave.
  [[nodiscard]] const Checksums& checksums() const { return checksums_; }

  // These are valid once it has been examined.
  [[nodiscard]] uint32_t file_crc() const { return file_crc_; }
  /// Their positions among the plan's items.
  [[nodiscard]] const std::vector<size_t>& items_with_nans() const { return items_with_nans_; }
  /// Judged by this rank's part alone.
  [[nodiscard]] bool has_diverged() const { return has_diverged_; }

 private:
  static constexpr uint64_t kScanned = UINT64_MAX;
  static constexpr uint64_t kFramed = kScanned - 1;

  Image() = default;
  void frame();
  void find_nans();
  void advance_to(uint64_t progress);

  std::shared_ptr<const Slot> slot_;
  std::shared_ptr<const Plan> plan_;
  TailSizes sizes_;
  Checksums checksums_;
  Bytes size_;
  std::atomic<uint64_t> progress_ = 0;
  Status framed_;
  Status scanned_;
  Layout layout_;
  uint32_t file_crc_ = 0;
  std::vector<size_t> items_with_nans_;
  bool has_diverged_ = false;
};

}  // namespace stoker::checkpoint
