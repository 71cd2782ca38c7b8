#include "checkpoint_stager/slot_memory.h"

#include <fstream>
#include <limits>
#include <optional>

namespace stoker::checkpoint {
namespace {

std::optional<Bytes> available_memory() {
  std::ifstream meminfo("/proc/meminfo");
  std::string name;
  for (uint64_t size = 0; meminfo >> name >> size;
       meminfo.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
    if (name == "MemAvailable:") {
      return kibibytes(size);
    }
  }
  return std::nullopt;
}

std::shared_ptr<const Slot> lock(uint64_t id, SharedMemory memory) {
  const Status locked = memory.lock();
  return std::make_shared<Slot>(id, std::move(memory), locked ? "" : locked.error().message);
}

}  // namespace

Result<std::shared_ptr<const Slot>> make_slot(uint64_t id, Bytes capacity) {
  if (const std::optional<Bytes> available = available_memory();
      available && *available < capacity) {
    return fail(Code::kOutOfMemory, "it needs {} of staging memory, and the host has {} available",
                capacity, *available);
  }
  STOKER_ASSIGN(SharedMemory memory, SharedMemory::create("stoker-slot", capacity));
  STOKER_TRY(memory.populate());
  return lock(id, std::move(memory));
}

Result<std::shared_ptr<const Slot>> adopt_slot(uint64_t id, Fd memory) {
  STOKER_ASSIGN(SharedMemory mapped,
                SharedMemory::map(std::move(memory), SharedMemory::Access::kReadWrite));
  return lock(id, std::move(mapped));
}

}  // namespace stoker::checkpoint
