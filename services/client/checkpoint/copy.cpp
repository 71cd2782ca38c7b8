#include "services/client/checkpoint/copy.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <ranges>

#include "common/parallel.h"
#include "services/contracts/checkpoint/crc32.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace stoker::checkpoint {
namespace {

constexpr uint64_t kShareSize = 2 << 20;
/// A copy bypasses the processor's cache, so its bytes are also echoed into a buffer of this size,
/// which stays in the cache and is what gets checksummed.
constexpr size_t kEchoSize = 32 << 10;
constexpr size_t kEchoAlignment = 64;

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

/// `memcpy` with non-temporal stores: the destination is neither read first nor left in the cache.
/// With `Echo`, the bytes go to `echo` as well, which stays in the cache.
template <bool Echo>
void stream(std::byte* to, const std::byte* from, size_t size, std::byte* echo) {
  size_t done = 0;
  const auto copy_plainly = [&](size_t count) {
    std::memcpy(to + done, from + done, count);
    if constexpr (Echo) {
      std::memcpy(echo + done, to + done, count);
    }
    done += count;
  };
#ifdef __SSE2__
  constexpr size_t kLine = 64;
  constexpr size_t kPrefetchDistance = 4096;
  constexpr size_t kWorthAFence = 16 << 10;
  if (size >= kWorthAFence) {
    copy_plainly(-reinterpret_cast<uintptr_t>(to) % kLine);
    for (const size_t end = done + ((size - done) / kLine * kLine); done < end; done += kLine) {
      // The processor's own prefetching stops at each page.
      __builtin_prefetch(from + done + kPrefetchDistance);
#pragma GCC unroll 4
      for (size_t i = 0; i < kLine / sizeof(__m128i); ++i) {
        const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done) + i);
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + done) + i, bits);
        if constexpr (Echo) {
          _mm_storeu_si128(reinterpret_cast<__m128i*>(echo + done) + i, bits);
        }
      }
    }
    _mm_sfence();
  }
#endif
  copy_plainly(size - done);
}

/// The source is read once, so the checksum fits the copy even if another thread is changing it.
uint32_t copy_and_checksum(std::byte* to, const std::byte* from, uint64_t size) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): it is written before it is read.
  alignas(kEchoAlignment) std::array<std::byte, kEchoSize> echo;
  uint32_t crc = 0;
  for (uint64_t done = 0; done < size; done += echo.size()) {
    const size_t count = std::min<uint64_t>(echo.size(), size - done);
    stream<true>(to + done, from + done, count, echo.data());
    crc = crc32(std::span(echo).first(count), crc);
  }
  return crc;
}

/// Calls `work` on pieces of `tasks` from several threads, and joins the CRC-32s that it returns.
std::vector<uint32_t> share_out(std::span<const CopyTask> tasks, unsigned threads,
                                uint32_t (*work)(const CopyTask&, uint64_t skip, uint64_t size)) {
  struct Piece {
    size_t task;
    uint64_t skip;
    uint64_t size;
    uint32_t crc = 0;
  };
  std::vector<std::vector<Piece>> shares;
  uint64_t total = 0;
  for (size_t task = 0; task < tasks.size(); ++task) {
    for (uint64_t skip = 0; skip < tasks[task].size;) {
      const uint64_t size = std::min(kShareSize, tasks[task].size - skip);
      if (total >= shares.size() * kShareSize) {
        shares.emplace_back();
      }
      shares.back().push_back({task, skip, size});
      skip += size;
      total += size;
    }
  }
  const auto do_share = [&](size_t share, unsigned /*thread*/) -> Status {
    for (auto& [task, skip, size, crc] : shares[share]) {
      crc = work(tasks[task], skip, size);
    }
    return {};
  };
  (void)run_parallel(shares.size(), threads == 0 ? threads_for(total) : threads, do_share);
  std::vector<uint32_t> crcs(tasks.size());
  for (const Piece& piece : shares | std::views::join) {
    crcs[piece.task] = crc32_join(crcs[piece.task], piece.crc, piece.size);
  }
  return crcs;
}

}  // namespace

std::vector<uint32_t> copy_all(std::span<const CopyTask> tasks, unsigned threads) {
  return share_out(tasks, threads, [](const CopyTask& task, uint64_t skip, uint64_t size) {
    return copy_and_checksum(task.to + skip, task.from + skip, size);
  });
}

std::vector<uint32_t> checksum_all(std::span<const CopyTask> tasks) {
  return share_out(tasks, 0, [](const CopyTask& task, uint64_t skip, uint64_t size) {
    return crc32(std::span(task.from + skip, size));
  });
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
      stream<false>(to + (first - from), bytes.data() + first, static_cast<size_t>(end - first),
                    nullptr);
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
