#include "services/client/checkpoint/part_sender.h"

#include <algorithm>

#include "services/client/checkpoint/cell_writer.h"
#include "services/contracts/checkpoint/crc32.h"
#include "services/contracts/checkpoint/nans.h"

namespace stoker::checkpoint {
namespace {

/// This much is copied at a time, and then checksummed while it is still in the processor's cache.
constexpr size_t kChunkSize = kibibytes(32).count;

/// Turns a walk of the plan into the bytes of the file, and notes their checksum and their NaNs.
class Sender final : public ImageSink {
 public:
  Sender(CellWriter& out, const Plan& plan, const TensorSource& tensors,
         std::span<const std::string> tail)
      : out_(out), items_(plan.items()), tensors_(tensors), tail_(tail) {}

  uint32_t file_crc = 0;
  std::vector<size_t> items_with_nans;

 private:
  void on_framing(uint64_t /*offset*/, std::string_view bytes) override {
    file_crc = out_.append(bytes_of(bytes), file_crc);
  }

  // `Plan::walk` passes the tensors in order, leaving out aliases, and then the values and the
  // structure. So the position in that order says whose payload this is.
  uint32_t on_payload(uint64_t /*offset*/, uint64_t size) override {
    while (item_ < items_.size() && (!items_[item_].is_tensor() || items_[item_].alias_of)) {
      tensor_ += items_[item_++].is_tensor() ? 1 : 0;
    }
    uint32_t crc = 0;
    if (item_ < items_.size()) {
      crc = send_tensor(size);
      ++item_;
      ++tensor_;
    } else {
      crc = out_.append(bytes_of(tail_.front()), 0);
      tail_ = tail_.subspan(1);
    }
    file_crc = crc32_join(file_crc, crc, size);
    return crc;
  }

  uint32_t send_tensor(uint64_t size) {
    const Item& item = items_[item_];
    uint32_t crc = 0;
    bool found_nan = false;
    ByteView rest;
    for (uint64_t done = 0; done < size && out_.is_open();) {
      if (rest.empty()) {
        const Result<ByteView> more = tensors_(tensor_, done);
        if (!more || more->empty() || more->size() > size - done) {
          out_.give_up(more ? fail(Code::kInvalidArgument, "'{}' has changed its size", item.key)
                            : more.error());
          break;
        }
        rest = *more;
      }
      const ByteView chunk = rest.first(std::min(rest.size(), kChunkSize));
      crc = out_.append(chunk, crc);
      found_nan = found_nan || has_nan(*item.dtype, chunk);
      rest = rest.subspan(chunk.size());
      done += chunk.size();
    }
    if (found_nan) {
      items_with_nans.push_back(item_);
    }
    return crc;
  }

  CellWriter& out_;
  const std::vector<Item>& items_;
  const TensorSource& tensors_;
  std::span<const std::string> tail_;
  size_t item_ = 0;
  size_t tensor_ = 0;
};

}  // namespace

Result<bool> send_part(int socket, std::span<std::byte> buffer, const Submission& save,
                       const SaveInfo& name, uint32_t rank, const TensorSource& tensors,
                       std::span<const std::string> tail) {
  const Plan& plan = *save.plan;
  CellWriter out(socket, buffer);
  Sender sender(out, plan, tensors, tail);
  Layout layout = plan.walk(save.sizes, sender);
  out.end_file();
  if (plan.container() == Container::kRecords) {
    mark_nans(plan.items(), sender.items_with_nans, layout);
    const std::string index =
        encode_index(name, rank, plan.items(), layout, one_data_file(layout.size, sender.file_crc));
    const uint64_t size = index.size();
    out.send(std::as_bytes(std::span(&size, 1)));
    out.send(bytes_of(index));
  }
  STOKER_TRY(out.status());
  // The stager has it all now, so an interruption only ends the wait.
  return out.await_outcome();
}

}  // namespace stoker::checkpoint
