#include "services/client/checkpoint/part_reader.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "common/parallel.h"
#include "services/client/checkpoint/peer_part.h"
#include "services/contracts/checkpoint/crc32.h"
#include "services/contracts/checkpoint/read_retry.h"
#include "services/rpc/await.h"

namespace stoker::checkpoint {
namespace {

constexpr uint64_t kWindowSize = mebibytes(2).count;  // One huge page.
constexpr uint64_t kCachedBlockSize = kibibytes(128).count;
constexpr unsigned kReadsInFlight = 8;

/// What one extent has within one aligned window of the part.
struct Segment {
  Extent* extent;
  uint64_t offset;
  uint64_t size;
  uint32_t crc = 0;
};

/// Returns the part's bytes from `begin` to `end`. They stay valid until that thread's next call.
using Fetch = std::function<Result<ByteView>(uint64_t begin, uint64_t end, unsigned thread)>;

void consume(Segment& segment, ByteView bytes) {
  const uint64_t step = std::ranges::any_of(segment.extent->destinations, &Scatter::rearranges)
                            ? bytes.size()
                            : kCachedBlockSize;
  for (uint64_t done = 0; done < bytes.size(); done += step) {
    const ByteView block = bytes.subspan(done, std::min(step, bytes.size() - done));
    segment.crc = crc32(block, segment.crc);
    for (const Scatter& destination : segment.extent->destinations) {
      destination.take(segment.offset - segment.extent->offset + done, block);
    }
  }
}

Status read_windows(std::span<Extent> extents, unsigned threads, const Fetch& fetch,
                    const Progress& progress) {
  std::vector<std::vector<Segment>> windows;
  for (Extent& extent : extents) {
    for (uint64_t at = extent.offset, end = at + extent.size; at < end;) {
      const uint64_t size = std::min(end - at, kWindowSize - (at % kWindowSize));
      if (windows.empty() || windows.back().back().offset / kWindowSize != at / kWindowSize ||
          windows.back().back().offset + windows.back().back().size > at) {
        windows.emplace_back();
      }
      windows.back().push_back({&extent, at, size});
      at += size;
    }
  }
  std::atomic<uint64_t> unreported = 0;
  const auto report = [&] {
    if (progress) {
      progress({unreported.exchange(0)});
    }
  };
  Deadline next_check = Deadline::after(rpc::kInterruptPeriod);
  STOKER_TRY(run_parallel(windows.size(), threads, [&](size_t index, unsigned thread) -> Status {
    std::vector<Segment>& window = windows[index];
    const uint64_t begin = window.front().offset;
    STOKER_ASSIGN(const ByteView bytes,
                  fetch(begin, window.back().offset + window.back().size, thread));
    for (Segment& segment : window) {
      consume(segment, bytes.subspan(segment.offset - begin, segment.size));
    }
    unreported += bytes.size();
    if (thread != 0 || !next_check.expired()) {
      return {};
    }
    next_check = Deadline::after(rpc::kInterruptPeriod);
    report();
    return rpc::check_interrupt();
  }));
  report();
  for (const std::vector<Segment>& window : windows) {
    for (const Segment& segment : window) {
      segment.extent->crc = crc32_join(segment.extent->crc, segment.crc, segment.size);
    }
  }
  return {};
}

}  // namespace

Status read_extents(ByteView image, std::span<Extent> extents, const Progress& progress) {
  uint64_t total = 0;
  for (const Extent& extent : extents) {
    total += extent.size;
  }
  const auto fetch = [&](uint64_t begin, uint64_t end, unsigned /*thread*/) -> Result<ByteView> {
    if (end > image.size()) {
      return fail(Code::kCorrupt, "a snapshot in memory is shorter than its index says");
    }
    return image.subspan(begin, end - begin);
  };
  return read_windows(extents, threads_for(total), fetch, progress);
}

Status read_extents(const PeerPart& part, std::span<Extent> extents, const Progress& progress) {
  std::array<std::vector<std::byte>, kReadsInFlight> buffers;
  const auto fetch = [&](uint64_t begin, uint64_t end, unsigned thread) -> Result<ByteView> {
    std::vector<std::byte>& buffer = buffers.at(thread);
    buffer.resize(end - begin);
    STOKER_TRY(part.read(begin, buffer));
    return ByteView(buffer);
  };
  return read_windows(extents, kReadsInFlight, fetch, progress);
}

Status read_extents(File& file, const Path& path, std::span<Extent> extents,
                    const Progress& progress) {
  struct alignas(kWindowSize) Buffer {
    std::array<std::byte, kWindowSize> bytes;
  };

  std::array<std::unique_ptr<Buffer>, kReadsInFlight> buffers;
  const auto fetch = [&](uint64_t begin, uint64_t end, unsigned thread) -> Result<ByteView> {
    std::unique_ptr<Buffer>& buffer = buffers.at(thread);
    if (!buffer) {
      buffer = std::make_unique_for_overwrite<Buffer>();
      // A disk reads into physically contiguous memory about twice as fast.
      if (end - begin > kWindowSize / 2) {
        ::madvise(buffer.get(), sizeof(Buffer), MADV_HUGEPAGE);
      }
    }
    const uint64_t first = begin / kDirectAlignment * kDirectAlignment;
    const uint64_t last = (end + kDirectAlignment - 1) / kDirectAlignment * kDirectAlignment;
    const std::span<std::byte> into = std::span(buffer->bytes).first(last - first);
    STOKER_ASSIGN(const size_t count, with_retries([&] { return file.read_at(first, into); }));
    if (first + count < end) {
      return fail(Code::kCorrupt, "{} was cut short while it was being read", path);
    }
    return ByteView(into.subspan(begin - first, end - begin));
  };
  return read_windows(extents, kReadsInFlight, fetch, progress);
}

}  // namespace stoker::checkpoint
