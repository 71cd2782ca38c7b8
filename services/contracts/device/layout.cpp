#include "services/contracts/device/layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "stoker/device.h"

namespace stoker::agent {
namespace {

/// The largest size or stride, in bits. It is far above any real memory, and low enough that adding
/// one for each of 64 dimensions cannot overflow.
constexpr int64_t kMaxBits = int64_t{1} << 56;

bool multiply(int64_t a, int64_t b, int64_t& product) {
  return !__builtin_mul_overflow(a, b, &product) && product < kMaxBits && product > -kMaxBits;
}

template <std::size_t kSize>
void copy_elements(const std::byte* from, int64_t step, int64_t count, std::byte* to) {
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * int64_t{kSize}, from + i * step, kSize);
  }
}

void copy_byte_row(const std::byte* from, int64_t step, int64_t count, int64_t size,
                   std::byte* to) {
  if (step == size) {
    std::memcpy(to, from, static_cast<std::size_t>(count * size));
  } else if (size == 2) {
    copy_elements<2>(from, step, count, to);
  } else if (size == 4) {
    copy_elements<4>(from, step, count, to);
  } else if (size == 8) {
    copy_elements<8>(from, step, count, to);
  } else {
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + i * size, from + i * step, static_cast<std::size_t>(size));
    }
  }
}

/// Copies `count` bits. The destination's bits must be zero beforehand.
void copy_bits(const std::byte* from, int64_t from_bit, int64_t count, std::byte* to,
               int64_t to_bit) {
  for (int64_t i = 0; i < count; ++i, ++from_bit, ++to_bit) {
    to[to_bit / 8] |= ((from[from_bit / 8] >> (from_bit % 8)) & std::byte{1}) << (to_bit % 8);
  }
}

}  // namespace

Result<Layout> Layout::of(dlpack::DataType dtype, std::vector<int64_t> shape) {
  if (shape.size() > kMaxDimensions) {
    return fail(Code::kInvalidArgument, "a tensor has {} dimensions, and the limit is {}",
                shape.size(), kMaxDimensions);
  }
  Layout layout{dtype, std::move(shape)};
  const auto element_bits = static_cast<int64_t>(dtype.element_bits());
  if (element_bits == 0) {
    return fail(Code::kInvalidArgument, "a tensor's type has no bits or no lanes");
  }
  int64_t bits = element_bits;
  for (const int64_t extent : layout.shape) {
    if (extent < 0) {
      return fail(Code::kInvalidArgument, "{} has a negative extent", layout.describe());
    }
    if (!multiply(bits, std::max<int64_t>(extent, 1), bits)) {
      return fail(Code::kInvalidArgument, "{} is too large to address", layout.describe());
    }
  }
  if (std::ranges::count(layout.shape, 0) == 0) {
    layout.elements = static_cast<uint64_t>(bits / element_bits);
    layout.bytes = static_cast<uint64_t>((bits + 7) / 8);
  }
  return layout;
}

std::string Layout::describe() const {
  return fmt::format("{}[{}]", data_type_name(dtype), fmt::join(shape, ", "));
}

Result<StridedView> StridedView::of(const dlpack::Tensor& tensor, uint64_t dlpack_flags) {
  const auto ndim = static_cast<std::size_t>(tensor.ndim);
  if (ndim > kMaxDimensions || (ndim > 0 && tensor.shape == nullptr)) {
    return fail(Code::kInvalidArgument, "a tensor needs a shape of 0 to {} dimensions",
                kMaxDimensions);
  }
  StridedView view;
  view.device_ = tensor.device;
  STOKER_ASSIGN(view.layout_, Layout::of(tensor.dtype, {tensor.shape, tensor.shape + ndim}));
  if (view.layout_.elements == 0) {
    return view;
  }
  if (tensor.data == nullptr) {
    return fail(Code::kInvalidArgument, "{} has no data", view.layout_.describe());
  }
  const auto bits = static_cast<int64_t>(tensor.dtype.element_bits());
  const bool padded = (dlpack_flags & dlpack::kFlagSubBytePadded) != 0;
  const int64_t pitch = padded ? (bits + 7) / 8 * 8 : bits;

  int64_t lowest = 0;
  int64_t highest = 0;
  int64_t dense_stride = 1;
  for (std::size_t i = ndim; i-- > 0;) {
    const int64_t extent = tensor.shape[i];
    if (extent == 1) {
      continue;
    }
    int64_t step = 0;
    int64_t reach = 0;
    if (!multiply(tensor.strides != nullptr ? tensor.strides[i] : dense_stride, pitch, step) ||
        !multiply(step, extent - 1, reach)) {
      return fail(Code::kInvalidArgument, "the strides of {} are too large to address",
                  view.layout_.describe());
    }
    (reach < 0 ? lowest : highest) += reach;
    dense_stride *= extent;
    if (!view.steps_.empty() && step == view.steps_.back() * view.extents_.back()) {
      view.extents_.back() *= extent;
    } else {
      view.extents_.push_back(extent);
      view.steps_.push_back(step);
    }
  }
  if (view.steps_.empty()) {
    view.extents_ = {1};
    view.steps_ = {pitch};
  }
  const int64_t bytes_before = (7 - lowest) / 8;
  view.origin_ = bytes_before * 8;
  view.span_ = {static_cast<const std::byte*>(tensor.data) + tensor.byte_offset - bytes_before,
                static_cast<std::size_t>((view.origin_ + highest + bits + 7) / 8)};
  view.dense_ = view.steps_.size() == 1 && view.steps_[0] == bits;
  return view;
}

bool StridedView::on_host() const {
  return device_.device_type == dlpack::DeviceType::kCpu ||
         device_.device_type == dlpack::DeviceType::kCudaHost;
}

void StridedView::gather(const std::byte* span, std::byte* destination) const {
  if (layout_.elements == 0) {
    return;
  }
  if (dense_) {
    std::memcpy(destination, span, layout_.bytes);
    return;
  }
  const auto bits = static_cast<int64_t>(layout_.dtype.element_bits());
  if (bits % 8 != 0) {
    std::memset(destination, 0, layout_.bytes);
  }
  // Each pass copies one row of the innermost dimension, which is dimension 0 here, and then
  // advances `index` over the others like an odometer.
  std::vector<int64_t> index(extents_.size());
  int64_t from = origin_;
  for (int64_t done = 0; done < static_cast<int64_t>(layout_.elements); done += extents_[0]) {
    if (bits % 8 == 0) {
      copy_byte_row(span + from / 8, steps_[0] / 8, extents_[0], bits / 8,
                    destination + done * bits / 8);
    } else {
      for (int64_t i = 0; i < extents_[0]; ++i) {
        copy_bits(span, from + i * steps_[0], bits, destination, (done + i) * bits);
      }
    }
    for (std::size_t d = 1; d < index.size(); ++d) {
      from += steps_[d];
      if (++index[d] < extents_[d]) {
        break;
      }
      from -= steps_[d] * extents_[d];
      index[d] = 0;
    }
  }
}

}  // namespace stoker::agent
