#include "checkpoint_stager/image.h"

#include <algorithm>

#include "services/client/checkpoint/crc32.h"

namespace stoker::checkpoint {
namespace {

constexpr uint64_t kProgressStep = mebibytes(4).count;

class Framer final : public ImageSink {
 public:
  Framer(std::span<std::byte> image, std::atomic<uint64_t>& progress)
      : image_(image), progress_(progress) {}

  [[nodiscard]] uint32_t file_crc() const { return file_crc_; }

 private:
  void on_framing(uint64_t offset, std::string_view bytes) override {
    std::ranges::copy(bytes_of(bytes), image_.subspan(offset).begin());
    file_crc_ = crc32(bytes, file_crc_);
  }

  uint32_t on_payload(uint64_t offset, uint64_t size) override {
    uint32_t crc = 0;
    for (uint64_t at = offset; at < offset + size; at += kProgressStep) {
      if (at >= progress_ + kProgressStep) {
        progress_ = at;
        progress_.notify_all();
      }
      crc = crc32(image_.subspan(at, std::min(kProgressStep, offset + size - at)), crc);
    }
    file_crc_ = crc32_join(file_crc_, crc, size);
    return crc;
  }

  std::span<std::byte> image_;
  std::atomic<uint64_t>& progress_;
  uint32_t file_crc_ = 0;
};

}  // namespace

Result<std::shared_ptr<Image>> Image::make(std::shared_ptr<const Slot> slot,
                                           std::shared_ptr<const Plan> plan, TailSizes sizes) {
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
  image->size_ = size;
  return image;
}

void Image::frame() {
  Framer framer(slot_->memory.bytes(), progress_);
  layout_ = plan_->walk(sizes_, framer);
  file_crc_ = framer.file_crc();
  progress_ = kFramed;
  progress_.notify_all();
}

void Image::await(uint64_t size) const {
  for (uint64_t seen = progress_; seen < size; seen = progress_) {
    progress_.wait(seen);
  }
}

std::string Image::index(const SaveInfo& save, uint32_t rank) const {
  await(kFramed);
  return encode_index(save, rank, plan_->items(), layout_, file_crc_);
}

}  // namespace stoker::checkpoint
