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
inline constexpr size_t kMaxKeySize = 16384;
/// Of one tensor, and of one rank's file. It keeps sums of sizes far from overflow.
inline constexpr uint64_t kMaxBytes = uint64_t{1} << 50U;

using Shape = std::vector<int64_t>;

/// A rectangular region of a tensor.
struct Box {
  Shape offsets;
  Shape sizes;

  static Box whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }
  [[nodiscard]] bool lies_within(const Shape& shape) const;
  friend bool operator==(const Box&, const Box&) = default;
};

uint64_t element_count(const Shape& shape);
/// In elements, for dense row-major order.
Shape dense_strides(const Shape& shape);
/// As "[2, 3]".
std::string to_string(const Shape& shape);

enum class Kind : uint8_t {
  kTensor,
  kPickle,  ///< A plain pickle, which is framed as `torch.save` would frame it.
  kBytes,   ///< Stored as it is.
};

std::string_view to_string(Kind kind);
Result<Kind> parse_kind(std::string_view name);

/// One thing that one rank saves: a piece of a tensor, or a value.
struct Item {
  std::string key;
  Kind kind = Kind::kTensor;
  const Dtype* dtype = nullptr;
  Shape shape = {};  ///< Of the whole tensor.
  Box piece = {};
  std::string device = "cpu";
  /// Ranks have values of their own under this key. Otherwise all hold pieces of one.
  bool per_rank = false;
  /// The rank whose value this is a piece of, if it is per rank. By default, the one that saves it.
  std::optional<uint32_t> holder = {};
  /// The earlier item of the same rank whose record this one shares.
  std::optional<uint32_t> alias_of = {};
  /// Where the key lies in the nested state.
  std::vector<std::variant<std::string, int64_t>> path = {};
  /// If it is a parameter, the position among the state's optimizers of the one that trains it.
  std::optional<uint32_t> optimizer = {};

  [[nodiscard]] bool is_tensor() const { return kind == Kind::kTensor; }
  [[nodiscard]] uint64_t tensor_bytes() const { return element_count(piece.sizes) * dtype->size; }
  friend bool operator==(const Item&, const Item&) = default;
};

/// Checks all that the rest of the code assumes of one rank's items, whoever made them.
Status validate(std::span<const Item> items);

}  // namespace stoker::checkpoint
