#include "checkpoint_stager/save/image.h"

#include <algorithm>

#include "common/catching.h"
#include "services/contracts/checkpoint/crc32.h"
#include "services/contracts/checkpoint/nans.h"

namespace stoker::checkpoint {
namespace {

constexpr uint64_t kProgressStep = mebibytes(4).count;

/// Writes a file's framing into its slot, and works out the checksums of the payloads and the file.
class Framer final : public ImageSink {
 public:
  /// `known` are the payloads whose checksums the client gave, in order. They are not read.
  Framer(std::span<std::byte> image, std::span<const Payload> known,
         std::atomic<uint64_t>& progress)
      : image_(image), known_(known), progress_(progress) {}

  [[nodiscard]] uint32_t file_crc() const { return file_crc_; }

 private:
  void on_framing(uint64_t offset, std::string_view bytes) override {
    std::ranges::copy(bytes_of(bytes), image_.subspan(offset).begin());
    file_crc_ = crc32(bytes, file_crc_);
  }

  uint32_t on_payload(uint64_t offset, uint64_t size) override {
    const bool is_known = !known_.empty() && known_[0].offset == offset && known_[0].size == size;
    const uint32_t crc =
        is_known ? std::exchange(known_, known_.subspan(1))[0].crc : read(offset, size);
    file_crc_ = crc32_join(file_crc_, crc, size);
    return crc;
  }

  uint32_t read(uint64_t offset, uint64_t size) {
    uint32_t crc = 0;
    for (uint64_t at = offset; at < offset + size; at += kProgressStep) {
      if (at >= progress_ + kProgressStep) {
        progress_ = at;
        progress_.notify_all();
      }
      crc = crc32(image_.subspan(at, std::min(kProgressStep, offset + size - at)), crc);
    }
    return crc;
  }

  std::span<std::byte> image_;
  std::span<const Payload> known_;
  std::atomic<uint64_t>& progress_;
  uint32_t file_crc_ = 0;
};

}  // namespace

Result<std::shared_ptr<Image>> Image::make(std::shared_ptr<const Slot> slot,
                                           std::shared_ptr<const Plan> plan, TailSizes sizes,
                                           Checksums checksums) {
  STOKER_ASSIGN(const Plan::Tail tail, plan->place(sizes));
  const Bytes size{tail.file_size};
  if (size + Slot::kStampSize > slot->memory.size() ||
      slot->memory.size().count % kDirectAlignment != 0) {
    return fail(Code::kInvalidArgument, "a save of {} does not fit its slot of {}", size,
                slot->memory.size());
  }
  std::shared_ptr<Image> image(new Image);
  image->slot_ = std::move(slot);
  image->plan_ = std::move(plan);
  image->sizes_ = std::move(sizes);
  image->checksums_ = std::move(checksums);
  image->size_ = size;
  return image;
}

void Image::frame() {
  std::vector<Payload> known;
  for (size_t i = 0; i < std::min(checksums_.size(), plan_->tensors().size()); ++i) {
    if (const auto [offset, size] = plan_->tensors()[i];
        checksums_[i] != kNoChecksum && size != 0) {
      known.push_back({offset, size, static_cast<uint32_t>(checksums_[i])});
    }
  }
  Framer framer(slot_->memory.bytes(), known, progress_);
  layout_ = plan_->walk(sizes_, framer);
  file_crc_ = framer.file_crc();
}

void Image::find_nans() {
  const std::vector<Item>& items = plan_->items();
  for (size_t i = 0; i < items.size(); ++i) {
    const Payload& payload = layout_.records[i].payload;
    if (items[i].is_tensor() && !items[i].alias_of &&
        has_nan(*items[i].dtype, bytes().subspan(payload.offset, payload.size))) {
      items_with_nans_.push_back(i);
    }
  }
  if (!items_with_nans_.empty()) {
    // Other threads are reading `layout_` by now, so the marks go in a copy.
    Part part{.items = items, .layout = layout_};
    mark_nans(items, items_with_nans_, part.layout);
    has_diverged_ = summarize_nans({&part, 1}).has_diverged;
  }
}

void Image::frame_and_scan(bool looks_for_nans) {
  framed_ = catching([this] { frame(); });
  advance_to(kFramed);
  scanned_ = catching([&]() -> Status {
    if (framed_ && looks_for_nans) {
      find_nans();
    }
    return framed_;
  });
  advance_to(kScanned);
}

void Image::advance_to(uint64_t progress) {
  progress_ = progress;
  progress_.notify_all();
}

Status Image::framing_outcome() const {
  await(kFramed);
  return framed_;
}

void Image::await(uint64_t size) const {
  for (uint64_t seen = progress_; seen < size; seen = progress_) {
    progress_.wait(seen);
  }
}

Status Image::mark_nans_in(Layout& layout) const {
  await(kScanned);
  STOKER_TRY(scanned_);
  mark_nans(plan_->items(), items_with_nans_, layout);
  return {};
}

Result<std::string> Image::index(const SaveInfo& save, uint32_t rank) const {
  STOKER_TRY(framing_outcome());
  Layout layout = layout_;
  STOKER_TRY(mark_nans_in(layout));
  return encode_index(save, rank, plan_->items(), layout, one_data_file(layout.size, file_crc_));
}

}  // namespace stoker::checkpoint
