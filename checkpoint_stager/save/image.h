#pragma once

#include <atomic>
#include <memory>

#include "services/contracts/checkpoint/manifest.h"
#include "services/contracts/checkpoint/slot.h"

namespace stoker::checkpoint {

/// The contents of a sealed slot, as they are turned into a data file. Thread-safe.
///
/// The client has put the payloads in place. `frame_and_scan` then writes the framing between them,
/// checksums the payloads that the client has not, and scans the tensors for NaNs. Another thread
/// can write the file meanwhile, by following behind it with `await`.
class Image {
 public:
  /// Fails unless the file fits the slot.
  static Result<std::shared_ptr<Image>> make(std::shared_ptr<const Slot> slot,
                                             std::shared_ptr<const Plan> plan, TailSizes sizes,
                                             Checksums checksums);

  /// Call it once, and not on the loop's thread, since it may read the whole slot.
  void frame_and_scan(bool looks_for_nans);
  /// Whether `frame_and_scan` has finished.
  [[nodiscard]] bool is_scanned() const { return progress_ == kScanned; }
  /// Waits until the first `size` bytes are final.
  void await(uint64_t size) const;
  /// Waits until the whole file is final. It fails only if memory ran out during the framing.
  [[nodiscard]] Status framing_outcome() const;
  /// Where everything lies in the slot, with no NaNs marked. Call it only once `framing_outcome`
  /// has succeeded.
  [[nodiscard]] const Layout& framed_layout() const { return layout_; }
  /// Waits for `frame_and_scan` to finish, and marks the NaNs in a layout of this image's items.
  [[nodiscard]] Status mark_nans_in(Layout& layout) const;
  /// Waits for `frame_and_scan` to finish, and returns the part's encoded index.
  [[nodiscard]] Result<std::string> index(const SaveInfo& save, uint32_t rank) const;

  [[nodiscard]] const Slot& slot() const { return *slot_; }
  /// The size of the file, which is less than that of the slot.
  [[nodiscard]] Bytes size() const { return size_; }
  [[nodiscard]] ByteView bytes() const { return slot_->memory.bytes().first(size_.count); }
  [[nodiscard]] const Plan& plan() const { return *plan_; }
  [[nodiscard]] const TailSizes& sizes() const { return sizes_; }
  /// The checksums that the client gave.
  [[nodiscard]] const Checksums& checksums() const { return checksums_; }

  // The following are valid only once `is_scanned` is true.
  [[nodiscard]] uint32_t file_crc() const { return file_crc_; }
  /// The positions, among the plan's items, of the tensors that have NaNs.
  [[nodiscard]] const std::vector<size_t>& items_with_nans() const { return items_with_nans_; }
  /// Whether most of an optimizer's parameters have NaNs, judged by this rank's part alone.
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
  /// How many bytes are final, and later `kFramed` and then `kScanned`. Advancing it publishes the
  /// members below to other threads.
  std::atomic<uint64_t> progress_ = 0;
  Status framed_;
  Status scanned_;
  Layout layout_;
  uint32_t file_crc_ = 0;
  std::vector<size_t> items_with_nans_;
  bool has_diverged_ = false;
};

}  // namespace stoker::checkpoint
