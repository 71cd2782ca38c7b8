#include "services/client/checkpoint/copy.h"

#include <algorithm>
#include <cstring>

#include "services/client/checkpoint/parallel.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace stoker::checkpoint {
namespace {

constexpr uint64_t kShareSize = 2 << 20;

void gather_axis(std::byte*& to, const std::byte* from, std::span<const int64_t> sizes,
                 std::span<const int64_t> strides, int64_t element_size) {
  if (sizes.empty() || (sizes.size() == 1 && strides[0] == 1)) {
    const auto size = static_cast<size_t>(element_size * (sizes.empty() ? 1 : sizes[0]));
    std::memcpy(to, from, size);
    to += size;
    return;
  }
  for (int64_t i = 0; i < sizes[0]; ++i) {
    gather_axis(to, from + (i * strides[0] * element_size), sizes.subspan(1), strides.subspan(1),
                element_size);
  }
}

}  // namespace

void stream_copy(std::byte* to, const std::byte* from, size_t size) {
#ifdef __SSE2__
  constexpr size_t kLine = 64;
  constexpr size_t kWorthAFence = 16 << 10;
  if (size >= kWorthAFence) {
    const size_t head = -reinterpret_cast<uintptr_t>(to) % kLine;
    std::memcpy(to, from, head);
    for (to += head, from += head, size -= head; size >= kLine;
         to += kLine, from += kLine, size -= kLine) {
      for (size_t i = 0; i < kLine / sizeof(__m128i); ++i) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i,
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + i));
      }
    }
    _mm_sfence();
  }
#endif
  std::memcpy(to, from, size);
}

void copy_all(std::span<const CopyTask> tasks, unsigned threads) {
  std::vector<uint64_t> ends;
  ends.reserve(tasks.size());
  uint64_t total = 0;
  for (const CopyTask& task : tasks) {
    ends.push_back(total += task.size);
  }
  const auto copy_share = [&](size_t share, unsigned /*thread*/) -> Status {
    uint64_t at = share * kShareSize;
    const uint64_t stop = std::min(total, at + kShareSize);
    for (auto i = static_cast<size_t>(std::ranges::upper_bound(ends, at) - ends.begin()); at < stop;
         ++i) {
      const uint64_t skip = at - (ends[i] - tasks[i].size);
      const uint64_t size = std::min(stop, ends[i]) - at;
      stream_copy(tasks[i].to + skip, tasks[i].from + skip, size);
      at += size;
    }
    return {};
  };
  (void)run_parallel((total + kShareSize - 1) / kShareSize,
                     threads == 0 ? threads_for(total) : threads, copy_share);
}

void gather(std::byte* to, const std::byte* from, const Shape& sizes, const Shape& strides,
            uint32_t element_size) {
  if (element_count(sizes) != 0) {
    gather_axis(to, from, sizes, strides, element_size);
  }
}

bool Scatter::intersect(const Box& piece, const Box& region) {
  for (size_t d = 0; d < piece.sizes.size(); ++d) {
    if (std::max(piece.offsets[d], region.offsets[d]) >=
        std::min(piece.offsets[d] + piece.sizes[d], region.offsets[d] + region.sizes[d])) {
      return false;
    }
  }
  return true;
}

Scatter::Scatter(const Box& piece, const Box& region, std::byte* to, const Shape& strides,
                 uint32_t element_size)
    : run_(element_size), to_(to) {
  int64_t from_stride = element_size;
  for (size_t d = piece.sizes.size(); d-- > 0; from_stride *= piece.sizes[d]) {
    const int64_t first = std::max(piece.offsets[d], region.offsets[d]);
    const int64_t count =
        std::min(piece.offsets[d] + piece.sizes[d], region.offsets[d] + region.sizes[d]) - first;
    const int64_t to_stride = strides[d] * element_size;
    from_ += (first - piece.offsets[d]) * from_stride;
    to_ += (first - region.offsets[d]) * to_stride;
    if (axes_.empty() && from_stride == run_ && to_stride == run_) {
      run_ *= count;
    } else if (count != 1) {
      axes_.insert(axes_.begin(), {count, from_stride, to_stride});
    }
  }
}

void Scatter::take(uint64_t offset, std::span<const std::byte> bytes) const {
  take_axis(0, from_ - static_cast<int64_t>(offset), to_, bytes);
}

// `from` is where this slice starts in `bytes`; it is negative if the slice starts before them.
void Scatter::take_axis(size_t axis, int64_t from, std::byte* to,
                        std::span<const std::byte> bytes) const {
  const auto size = static_cast<int64_t>(bytes.size());
  if (axis == axes_.size()) {
    const int64_t first = std::max<int64_t>(from, 0);
    const int64_t end = std::min(from + run_, size);
    if (first < end) {
      stream_copy(to + (first - from), bytes.data() + first, static_cast<size_t>(end - first));
    }
    return;
  }
  const auto [count, from_stride, to_stride] = axes_[axis];
  for (int64_t i = std::max<int64_t>(-from / from_stride, 0);
       i < count && from + (i * from_stride) < size; ++i) {
    take_axis(axis + 1, from + (i * from_stride), to + (i * to_stride), bytes);
  }
}

}  // namespace stoker::checkpoint
