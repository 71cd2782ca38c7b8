#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/result.h"
#include "stoker/dlpack.h"

namespace stoker::agent {

inline constexpr std::size_t kMaxDimensions = 64;

/// The type and shape of a dense row-major tensor. Elements narrower than a byte are packed, the
/// first in the lowest bits.
struct Layout {
  dlpack::DataType dtype;
  std::vector<int64_t> shape;
  uint64_t elements = 0;
  uint64_t bytes = 0;

  /// `InvalidArgument` for a negative extent, an empty type, or a size that overflows.
  static Result<Layout> of(dlpack::DataType dtype, std::vector<int64_t> shape);
  /// "float32[2, 3]".
  std::string describe() const;
  bool operator==(const Layout&) const = default;
};

/// A checked DLPack view. It owns its shape and strides, but not its elements.
class StridedView {
 public:
  static Result<StridedView> of(const dlpack::Tensor& tensor, uint64_t dlpack_flags);

  const Layout& layout() const { return layout_; }
  dlpack::Device device() const { return device_; }
  bool on_host() const;
  /// Whether the bytes of `span` are already those of a dense tensor.
  bool dense() const { return dense_; }
  /// From the lowest to the highest byte of any element, in the memory of `device`.
  std::span<const std::byte> span() const { return span_; }

  /// Writes the elements densely. `span` is `span()` or a copy of it on the host, and must not
  /// overlap `destination`.
  void gather(const std::byte* span, std::byte* destination) const;

 private:
  Layout layout_;
  dlpack::Device device_;
  /// Dimensions of one element are dropped, and neighbours that step as one are merged.
  std::vector<int64_t> extents_;
  std::vector<int64_t> steps_;  // In bits, like the next.
  int64_t origin_ = 0;          // The first element's place in `span_`.
  std::span<const std::byte> span_;
  bool dense_ = true;
};

}  // namespace stoker::agent
