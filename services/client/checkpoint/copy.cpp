#include "services/client/checkpoint/copy.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <ranges>

#include "common/parallel.h"
#include "services/client/checkpoint/transpose.h"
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

/// Copies `count` runs of `size` bytes. A size that is known when compiling needs no call for each.
void copy_runs(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
               int64_t count, int64_t size) {
  const auto each = [&](auto copy) {
    for (int64_t i = 0; i < count; ++i) {
      copy(to + (i * to_stride), from + (i * from_stride));
    }
  };
  switch (size) {
    case 1:
      return each([](std::byte* run, const std::byte* source) { *run = *source; });
    case 2:
      return each([](std::byte* run, const std::byte* source) { std::memcpy(run, source, 2); });
    case 4:
      return each([](std::byte* run, const std::byte* source) { std::memcpy(run, source, 4); });
    case 8:
      return each([](std::byte* run, const std::byte* source) { std::memcpy(run, source, 8); });
    default:
      return each([&](std::byte* run, const std::byte* source) {
        stream<false>(run, source, size, nullptr);
      });
  }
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
    if (task.strided == nullptr) {
      return copy_and_checksum(task.to + skip, task.from + skip, size);
    }
    const std::span packed(task.to + skip, size);
    task.strided->pack(skip, packed);
    return crc32(packed);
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
    Scatter::of_source(from, sizes, strides, element_size)
        .pack(0, {to, element_count(sizes) * element_size});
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
    : run_(element_size), region_(to) {
  int64_t piece_stride = element_size;
  int64_t extent = element_size;
  for (size_t d = piece.sizes.size(); d-- > 0; piece_stride *= piece.sizes[d]) {
    const int64_t first = std::max(piece.offsets[d], region.offsets[d]);
    const int64_t count =
        std::min(piece.offsets[d] + piece.sizes[d], region.offsets[d] + region.sizes[d]) - first;
    const int64_t region_stride = strides[d] * element_size;
    start_ += (first - piece.offsets[d]) * piece_stride;
    region_ += (first - region.offsets[d]) * region_stride;
    Axis* const inner = axes_.empty() ? nullptr : &axes_.front();
    if (inner == nullptr && piece_stride == run_ && region_stride == run_) {
      run_ *= count;
    } else if (inner != nullptr && piece_stride == inner->count * inner->piece_stride &&
               region_stride == inner->count * inner->region_stride) {
      inner->count *= count;
    } else if (count != 1) {
      axes_.insert(axes_.begin(), {count, piece_stride, region_stride, extent});
    }
    extent += (count - 1) * piece_stride;
  }
}

// Both directions share their code, so the side that is only read loses its `const` on the way.
// NOLINTBEGIN(cppcoreguidelines-pro-type-const-cast)
Scatter Scatter::of_source(const std::byte* from, const Shape& sizes, const Shape& strides,
                           uint32_t element_size) {
  return {Box::whole(sizes), Box::whole(sizes), const_cast<std::byte*>(from), strides,
          element_size};
}

void Scatter::take(uint64_t offset, std::span<const std::byte> bytes) const {
  copy_part(Direction::kToRegion, 0, start_ - static_cast<int64_t>(offset), region_,
            {const_cast<std::byte*>(bytes.data()), bytes.size()});
}
// NOLINTEND(cppcoreguidelines-pro-type-const-cast)

void Scatter::pack(uint64_t offset, std::span<std::byte> bytes) const {
  copy_part(Direction::kToPiece, 0, start_ - static_cast<int64_t>(offset), region_, bytes);
}

bool Scatter::rearranges() const { return !axes_.empty() && can_transpose(run_); }

void Scatter::copy_part(Direction direction, size_t axis, int64_t at, std::byte* region,
                        std::span<std::byte> bytes) const {
  const auto size = static_cast<int64_t>(bytes.size());
  if (axis == axes_.size()) {
    const int64_t first = std::max<int64_t>(at, 0);
    const int64_t end = std::min(at + run_, size);
    if (first < end && direction == Direction::kToRegion) {
      stream<false>(region + (first - at), bytes.data() + first, end - first, nullptr);
    } else if (first < end) {
      std::memcpy(bytes.data() + first, region + (first - at), end - first);
    }
    return;
  }
  const auto [count, piece_stride, region_stride, extent] = axes_[axis];
  for (int64_t i = std::max<int64_t>(-at / piece_stride, 0);
       i < count && at + (i * piece_stride) < size;) {
    const int64_t here = at + (i * piece_stride);
    if (here < 0 || here + extent > size) {
      copy_part(direction, axis + 1, here, region + (i++ * region_stride), bytes);
      continue;
    }
    const int64_t whole = std::min(count - i, ((size - here - extent) / piece_stride) + 1);
    copy_whole(direction, axis, whole, bytes.data() + here, region + (i * region_stride));
    i += whole;
  }
}

void Scatter::copy_whole(Direction direction, size_t axis, int64_t count, std::byte* piece,
                         std::byte* region) const {
  const Axis& own = axes_[axis];
  const Axis& last = axes_.back();
  const bool to_region = direction == Direction::kToRegion;
  if (axis + 1 == axes_.size()) {
    if (to_region) {
      copy_runs(region, own.region_stride, piece, own.piece_stride, count, run_);
    } else {
      copy_runs(piece, own.piece_stride, region, own.region_stride, count, run_);
    }
  } else if (axis + 2 == axes_.size() && own.region_stride == run_ && last.piece_stride == run_ &&
             can_transpose(run_)) {
    // A transposed matrix is one of these, and so is each image of a channels-last tensor.
    if (to_region) {
      transpose(region, last.region_stride, piece, own.piece_stride, count, last.count, run_);
    } else {
      transpose(piece, own.piece_stride, region, last.region_stride, last.count, count, run_);
    }
  } else {
    for (int64_t i = 0; i < count; ++i) {
      copy_whole(direction, axis + 1, axes_[axis + 1].count, piece + (i * own.piece_stride),
                 region + (i * own.region_stride));
    }
  }
}

}  // namespace stoker::checkpoint
