#pragma once

#include <memory>
#include <span>
#include <vector>

#include "common/result.h"
#include "services/contracts/checkpoint/item.h"
#include "services/contracts/checkpoint/zip_writer.h"

namespace stoker::checkpoint {

/// Raise this whenever the layout of a data file changes. The client copies payloads into a slot
/// and the stager writes the framing around them, so both must compute the same offsets.
inline constexpr uint32_t kLayoutVersion = 1;

/// The format of a data file.
enum class Container : uint8_t {
  kRecords,  ///< A `.distcp` file: one `torch.save` archive after another.
  kArchive,  ///< A `.pt` file: one archive, with an entry for each item.
  kPlain,    ///< Any other file: the items' bytes end to end, with no framing.
};

/// Where an item lies in its data file, in bytes.
struct Record {
  /// `offset` and `length` span the item's whole archive, which DCP hands to `torch.load`.
  uint64_t offset = 0;
  uint64_t length = 0;
  Payload payload;  ///< The item's own bytes, without the framing.
  bool has_nan = false;
  uint32_t file = 0;  ///< Which of its part's data files it is in. In a slot there is only one.
};

/// The bytes of a record that come before its payload, and those that come after.
struct Framing {
  std::string head;
  std::string tail;
};

/// Returns the framing of a tensor's record that starts at `offset` in a file, and whose payload
/// has the checksum `crc`.
Framing frame_tensor(const Item& item, uint64_t offset, uint32_t crc);

/// The sizes in bytes of a file's *tail*, which is what follows the tensors. They may change from
/// save to save under one plan.
struct TailSizes {
  std::vector<uint64_t> values;  ///< One for each item that is not a tensor.
  /// The size of the *structure*, which is the client's own description of how the state nests.
  uint64_t structure = 0;
};

/// The CRC-32 of each of a plan's tensors, or `kNoChecksum` where the stager must work it out.
using Checksums = std::vector<int64_t>;
inline constexpr int64_t kNoChecksum = -1;

/// Where everything lies in one save's file.
struct Layout {
  std::vector<Record> records;  ///< One for each item.
  Payload structure;            ///< It is always in the first data file.
  uint64_t size = 0;            ///< The size of it all as one file, which is how a slot holds it.
};

/// The validated items of one rank, and the layout of the data file that holds them. One plan
/// serves every save for as long as the state keeps its keys and shapes. Immutable.
///
/// A slot holds the exact image of that file: first the tensors, at offsets that the plan fixes,
/// then the values and the structure.
class Plan {
 public:
  /// Fails with `InvalidArgument` if the items are not valid, or are too many for one message.
  static Result<std::shared_ptr<const Plan>> make(std::vector<Item> items,
                                                  Container container = Container::kRecords);

  [[nodiscard]] const std::vector<Item>& items() const { return items_; }
  [[nodiscard]] Container container() const { return container_; }
  /// Whether it is of a lone file, and not of a part of a checkpoint.
  [[nodiscard]] bool is_lone_file() const { return container_ != Container::kRecords; }
  [[nodiscard]] size_t value_count() const { return items_.size() - tensors_.size(); }

  /// Where a tensor's bytes go in the file.
  struct Tensor {
    uint64_t offset = 0;
    uint64_t size = 0;  ///< Zero for an alias, which needs no copy.
  };
  /// One for each item that is a tensor, in the order of `items`.
  [[nodiscard]] const std::vector<Tensor>& tensors() const { return tensors_; }

  /// Where the values and the structure go in the file.
  struct Tail {
    std::vector<uint64_t> value_offsets;
    uint64_t structure_offset = 0;
    uint64_t file_size = 0;
  };
  /// Works out where values and a structure of these sizes go. Its cost does not depend on the
  /// number of tensors, so it can be called for every save.
  [[nodiscard]] Result<Tail> place(const TailSizes& sizes) const;

  /// Passes the whole file to `sink` from front to back, and returns where everything went. `place`
  /// must have accepted `sizes`.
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
