#include "checkpoint_stager/memory/slot_memory.h"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <memory>

#include "common/files/file_system.h"
#include "common/parallel.h"

namespace stoker::checkpoint {
namespace {

constexpr size_t kHugePage = mebibytes(2).count;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, of Linux 6.1, which glibc 2.36 does not name.

/// The policy belongs to the shared memory, and so holds for every mapping of it. A sandbox may
/// refuse the call, which costs only speed.
void prefer_node(const SharedMemory& memory, int32_t node) {
  constexpr int32_t kMostNodes = 1024;
  if (node >= 0 && node < kMostNodes) {
    std::array<uint64_t, kMostNodes / 64> nodes{};
    nodes.at(node / 64) = uint64_t{1} << (node % 64);
    // The kernel reads one bit fewer than it is told.
    ::syscall(SYS_mbind, memory.data(), memory.size().count, long{MPOL_PREFERRED}, nodes.data(),
              kMostNodes + 1L, 0L);
  }
}

/// Huge pages halve the time to map a slot, and to write it. Most hosts give shared memory none
/// unless asked by `MADV_COLLAPSE`, which needs an aligned mapping, and one small page already
/// present in each huge one. Any range for which this is refused gets small pages later.
void ask_for_huge_pages(const SharedMemory& memory) {
  const size_t size = memory.size().count / kHugePage * kHugePage;
  const size_t reserved = size + kHugePage;
  void* const region = ::mmap(nullptr, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (region == MAP_FAILED) {
    return;
  }
  void* start = region;
  size_t room = reserved;
  std::align(kHugePage, size, start, room);
  if (::mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory.descriptor(), 0) !=
      MAP_FAILED) {
    (void)run_parallel(size / kHugePage, threads_for(size), [&](size_t index, unsigned) -> Status {
      std::byte* const page = static_cast<std::byte*>(start) + (index * kHugePage);
      *page = {};
      return ::madvise(page, kHugePage, kCollapse) == 0 || errno == EAGAIN
                 ? Status()
                 : fail_errno("no huge page");
    });
  }
  ::munmap(region, reserved);
}

struct SlotDeleter {
  bool frees_pages = false;

  void operator()(const Slot* slot) const {
    // The last page stays, since its stamp tells a client that its save was committed.
    const uint64_t size = slot->memory.size().count;
    if (frees_pages && size > kDirectAlignment) {
      ::fallocate(slot->memory.descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
                  static_cast<off_t>(size - kDirectAlignment));
    }
    delete slot;
  }
};

std::shared_ptr<const Slot> lock(uint64_t id, SharedMemory memory) {
  const Status locked = memory.lock();
  return {new Slot{id, std::move(memory), locked ? "" : locked.error().message}, SlotDeleter()};
}

}  // namespace

Result<std::shared_ptr<const Slot>> make_slot(uint64_t id, Bytes capacity, int32_t node) {
  STOKER_ASSIGN(SharedMemory memory, SharedMemory::create("stoker-slot", capacity));
  prefer_node(memory, node);
  ask_for_huge_pages(memory);
  STOKER_TRY(memory.populate());
  return lock(id, std::move(memory));
}

Result<std::shared_ptr<const Slot>> adopt_slot(uint64_t id, Fd memory) {
  STOKER_ASSIGN(SharedMemory mapped,
                SharedMemory::map(std::move(memory), SharedMemory::Access::kReadWrite));
  if (mapped.size() < Slot::kStampSize) {
    return fail(Code::kInvalidArgument, "a slot must have room for its stamp");
  }
  return lock(id, std::move(mapped));
}

void free_when_unused(const std::shared_ptr<const Slot>& slot) {
  std::get_deleter<SlotDeleter>(slot)->frees_pages = true;
}

}  // namespace stoker::checkpoint
