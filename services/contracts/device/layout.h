#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/result.h"
#include "stoker/dlpack.h"

namespace stoker::agent {

inline constexpr std::size_t kMaxDimensions = 64;

/// The type and shape of a dense row-major tensor. Elements narrower than a byte are packed, with
/// the first in the lowest bits. Make one with `of`, which computes `elements` and `bytes`.
struct Layout {
  dlpack::DataType dtype;
  std::vector<int64_t> shape;
  uint64_t elements = 0;
  uint64_t bytes = 0;

  /// `InvalidArgument` for a negative extent, a type with no bits, too many dimensions, or a size
  /// that overflows.
  static Result<Layout> of(dlpack::DataType dtype, std::vector<int64_t> shape);
  /// Formats it for a message, as in "float32[2, 3]".
  std::string describe() const;
  bool operator==(const Layout&) const = default;
};

/// A DLPack view whose shape and strides have been checked, and which can be copied into a dense
/// tensor. It has its own copy of the shape and strides, but only borrows the elements.
class StridedView {
 public:
  /// `dlpack_flags` are those of the managed tensor, and say whether narrow elements are padded.
  /// `InvalidArgument` if the view is malformed.
  static Result<StridedView> of(const dlpack::Tensor& tensor, uint64_t dlpack_flags);

  /// The layout of a dense copy.
  const Layout& layout() const { return layout_; }
  dlpack::Device device() const { return device_; }
  bool on_host() const;
  /// Whether `span` already holds exactly the bytes of a dense copy.
  bool dense() const { return dense_; }
  /// The bytes from the lowest to the highest that any element occupies, in the memory of `device`.
  std::span<const std::byte> span() const { return span_; }

  /// Writes a dense copy to `destination`, reading the elements from `span`. That is the start of
  /// `span()`, or of a copy of it on the host, and must not overlap `destination`.
  void gather(const std::byte* span, std::byte* destination) const;

 private:
  Layout layout_;
  dlpack::Device device_;
  /// The dimensions, innermost first. Those of one element are dropped, and neighbours that can be
  /// walked as one are merged.
  std::vector<int64_t> extents_;
  /// The stride of each dimension, in bits.
  std::vector<int64_t> steps_;
  /// The offset of the first element in `span_`, in bits.
  int64_t origin_ = 0;
  std::span<const std::byte> span_;
  bool dense_ = true;
};

}  // namespace stoker::agent
