#include "services/client/checkpoint/huge_pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>

#include "common/parallel.h"

namespace stoker::checkpoint {
namespace {

constexpr uintptr_t kHugePage = 2 << 20;
/// What an allocator leaves between two blocks that count as neighbours.
constexpr uintptr_t kWidestGap = 16 << 10;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, of Linux 6.1, which glibc 2.36 does not name.

uintptr_t start_of(std::span<std::byte> block) { return reinterpret_cast<uintptr_t>(block.data()); }

void advise(uintptr_t start, uintptr_t size, int advice) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a page may span several blocks.
  ::madvise(reinterpret_cast<void*>(start), size, advice);
}

}  // namespace

void prefer_huge_pages(std::vector<std::span<std::byte>> blocks) {
  std::ranges::sort(blocks, {}, start_of);
  // The allocator has written a header before each block. A fault never brings in a huge page where
  // there is a small one already, so those have to be asked for one by one.
  std::vector<uintptr_t> begun;
  for (size_t first = 0, last = 0; first < blocks.size(); first = last) {
    uintptr_t end = start_of(blocks[first]);
    for (; last < blocks.size() && start_of(blocks[last]) <= end + kWidestGap; ++last) {
      end = std::max(end, start_of(blocks[last]) + blocks[last].size());
    }
    const uintptr_t low = (start_of(blocks[first]) + kHugePage - 1) / kHugePage * kHugePage;
    const uintptr_t high = end / kHugePage * kHugePage;
    if (low >= high) {
      continue;
    }
    advise(low, high - low, MADV_HUGEPAGE);
    for (size_t i = first; i < last; ++i) {
      const uintptr_t page = start_of(blocks[i]) / kHugePage * kHugePage;
      if (page >= low && page < high && (begun.empty() || begun.back() != page)) {
        begun.push_back(page);
      }
    }
  }
  (void)run_parallel(begun.size(), threads_for(begun.size() * kHugePage),
                     [&](size_t index, unsigned /*thread*/) -> Status {
                       advise(begun[index], kHugePage, kCollapse);
                       return {};
                     });
}

}  // namespace stoker::checkpoint
