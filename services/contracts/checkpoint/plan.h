#pragma once

#include <memory>
#include <span>
#include <vector>

#include "common/result.h"
#include "services/contracts/checkpoint/item.h"
#include "services/contracts/checkpoint/zip_writer.h"

namespace stoker::checkpoint {

/// Changes whenever framing does: a client and its stager must place payloads alike.
inline constexpr uint32_t kLayoutVersion = 1;

enum class Container : uint8_t {
  kRecords,  ///< A `.distcp` file: one `torch.save` archive after another.
  kArchive,  ///< A `.pt` file: one archive, with an entry for each item.
};

/// Where an item lies in its file.
struct Record {
  uint64_t offset = 0;  ///< With `length`, what DCP hands to `torch.load`.
  uint64_t length = 0;
  Payload payload;
  bool has_nan = false;
};

/// The sizes of what may change from save to save under one plan.
struct TailSizes {
  std::vector<uint64_t> values;  ///< One for each item that is no tensor.
  uint64_t structure = 0;
};

/// The CRC-32 of each of a plan's tensors, or `kNoChecksum` where the stager must work it out.
using Checksums = std::vector<int64_t>;
inline constexpr int64_t kNoChecksum = -1;

/// Where everything lies in one save's file.
struct Layout {
  std::vector<Record> records;  ///< One for each item.
  Payload structure;
  uint64_t size = 0;
};

/// The valid items of one rank, and the file that they make. A slot holds the exact image of that
/// file: first the tensors, at offsets that the plan fixes, then the values and the structure.
/// Immutable.
class Plan {
 public:
  static Result<std::shared_ptr<const Plan>> make(std::vector<Item> items,
                                                  Container container = Container::kRecords);

  [[nodiscard]] const std::vector<Item>& items() const { return items_; }
  [[nodiscard]] Container container() const { return container_; }
  [[nodiscard]] size_t value_count() const { return items_.size() - tensors_.size(); }

  struct Tensor {
    uint64_t offset = 0;
    uint64_t size = 0;  ///< Zero for an alias, which needs no copy.
  };
  /// In plan order.
  [[nodiscard]] const std::vector<Tensor>& tensors() const { return tensors_; }

  struct Tail {
    std::vector<uint64_t> value_offsets;
    uint64_t structure_offset = 0;
    uint64_t file_size = 0;
  };
  /// Places the values and the structure, in time that does not depend on the tensors.
  [[nodiscard]] Result<Tail> place(const TailSizes& sizes) const;

  /// Passes the whole file to `sink`. `place` must have accepted `sizes`.
  Layout walk(const TailSizes& sizes, ImageSink& sink) const;

 private:
  Plan(std::vector<Item> items, Container container);
  std::vector<Record> walk_tensors(ImageSink& sink) const;

  std::vector<Item> items_;
  Container container_;
  std::vector<Tensor> tensors_;
  std::vector<size_t> value_items_;
  uint64_t tensors_end_ = 0;
};

}  // namespace stoker::checkpoint
