#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "common/result.h"
#include "services/contracts/dtype.h"

namespace stoker::checkpoint {

inline constexpr size_t kMaxDimensions = 64;
inline constexpr size_t kMaxKeySize = 16384;  ///< In bytes.
/// The largest size of one tensor, and of one rank's file. It keeps sums of sizes from overflowing.
inline constexpr uint64_t kMaxBytes = uint64_t{1} << 50U;

using Shape = std::vector<int64_t>;

/// A rectangular region of a tensor, with an offset and a size in elements for each axis.
struct Box {
  Shape offsets;
  Shape sizes;

  static Box whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }
  [[nodiscard]] bool lies_within(const Shape& shape) const;
  friend bool operator==(const Box&, const Box&) = default;
};

uint64_t element_count(const Shape& shape);
/// Returns the strides, in elements, of a dense row-major tensor of that shape.
Shape dense_strides(const Shape& shape);
/// Formats a shape as "[2, 3]".
std::string to_string(const Shape& shape);

/// What an item holds. Anything that is not a tensor is called a value.
enum class Kind : uint8_t {
  kTensor,
  kPickle,  ///< A plain pickle, which is stored in an archive as `torch.save` would store it.
  kBytes,   ///< Bytes that are stored as they are.
};

std::string_view to_string(Kind kind);
Result<Kind> parse_kind(std::string_view name);

/// Describes one thing that one rank saves, which is a piece of a tensor or a value.
struct Item {
  std::string key;  ///< Its name in the flattened state, such as "model.fc.weight".
  Kind kind = Kind::kTensor;
  const Dtype* dtype = nullptr;  ///< Null for a value.
  Shape shape = {};              ///< The shape of the whole tensor, across all ranks.
  Box piece = {};                ///< The region of the tensor that this item holds.
  std::string device = "cpu";
  /// If true, each rank has a value of its own under this key. Otherwise all the ranks' items are
  /// pieces of one value.
  bool per_rank = false;
  /// For a per-rank key, the rank whose value this is a piece of. If absent, it is the saving rank.
  std::optional<uint32_t> holder = {};
  /// The position of an earlier item of this rank whose bytes this one shares, as tied weights do.
  std::optional<uint32_t> alias_of = {};
  /// The dict keys and list indices that lead to it in the nested state.
  std::vector<std::variant<std::string, int64_t>> path = {};
  /// If it is a parameter, the position among the state's optimizers of the one that trains it.
  std::optional<uint32_t> optimizer = {};
  /// For a tensor that only carries another Python value's bytes, what its record unpickles as:
  /// "bytes", "bytearray", or an array of this NumPy dtype, each of whose elements is the last
  /// axis.
  std::string loads_as = {};

  [[nodiscard]] bool is_tensor() const { return kind == Kind::kTensor; }
  /// Whether other programs, such as stock DCP, are to see a tensor.
  [[nodiscard]] bool loads_as_tensor() const { return is_tensor() && loads_as.empty(); }
  [[nodiscard]] uint64_t tensor_bytes() const { return element_count(piece.sizes) * dtype->size; }
  friend bool operator==(const Item&, const Item&) = default;
};

/// Checks all that the rest of the code assumes of one rank's items, whoever made them.
Status validate(std::span<const Item> items);

}  // namespace stoker::checkpoint
