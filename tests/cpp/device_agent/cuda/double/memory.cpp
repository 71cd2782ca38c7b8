// Memory. An allocation is a memfd, a reservation is host address space with no access, and a
// device address is the host's with a bit set that no host address has.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "tests/cpp/device_agent/cuda/double/driver.h"

namespace stoker::cuda {
namespace {

constexpr Address kDeviceBit = Address{1} << 60U;
constexpr uint64_t kMagic = 0xC0DA'D0B1'E000'0001;
constexpr std::size_t kPage = 65536;
constexpr auto kAlreadyRegistered = static_cast<Outcome>(712);

/// Takes the first page of an allocation's memfd.
struct Heading {
  uint64_t magic;
  uint64_t size;
  int64_t gpu;
  int64_t exportable;
};

struct Allocation {
  int descriptor;
  Heading heading;
};

struct Mapping {
  std::size_t size;
  int64_t gpu;
  int protection = PROT_NONE;
};

struct AddressSpace {
  std::map<Address, std::size_t> reservations;
  std::map<Address, Mapping> mappings;
  std::map<void*, std::size_t> pinned;
};

AddressSpace& space() {
  static auto* const state = new AddressSpace;
  return *state;
}

Allocation& allocation_of(AllocationHandle handle) {
  return Handles<Allocation>::at(reinterpret_cast<Allocation*>(handle));
}

AllocationHandle make_handle(int descriptor, Heading heading) {
  return reinterpret_cast<AllocationHandle>(Handles<Allocation>::make({descriptor, heading}));
}

void check(const AllocationProperties& properties) {
  require(properties.type == kAllocationIsPinned && properties.location.type == kLocationIsDevice &&
              (properties.handle_types & ~kHandleIsDescriptor) == 0 &&
              properties.windows_metadata == nullptr &&
              properties.flags == decltype(properties.flags){},
          "an allocation is pinned on a device, and its other properties are zero");
  gpu_of(properties.location.id);
}

void* map_nothing(void* at, std::size_t size) {
  return ::mmap(at, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | (at != nullptr ? MAP_FIXED : 0),
                -1, 0);
}

bool overlaps_mapping(Address address, std::size_t size) {
  return std::ranges::any_of(space().mappings, [&](const auto& entry) {
    return entry.first < address + size && address < entry.first + entry.second.size;
  });
}

void* accessible(const Call& call, Address address, std::size_t size, int protection) {
  const auto after = space().mappings.upper_bound(address);
  require(size != 0 && after != space().mappings.begin(), "a copy needs some device memory");
  const auto& [start, mapping] = *std::prev(after);
  require(address + size <= start + mapping.size && (mapping.protection & protection) != 0 &&
              mapping.gpu == call.context().gpu,
          "a copy must lie in one mapping, which the current context may access");
  return host_pointer(address);
}

Work copy(void* to, const void* from, std::size_t size, std::vector<Address> touches) {
  return {[=] {
            std::memcpy(to, from, size);
            return Outcome::kSuccess;
          },
          std::move(touches)};
}

}  // namespace

void* host_pointer(Address address) {
  return reinterpret_cast<void*>((address & kDeviceBit) != 0 ? address ^ kDeviceBit : 0);
}

Outcome cuMemGetAllocationGranularity(std::size_t* granularity,
                                      const AllocationProperties* properties, int option) {
  const Call call;
  check(*properties);
  require(option == kMinimumGranularity, "the double knows only the minimum granularity");
  *granularity = kGranularity;
  return Outcome::kSuccess;
}

Outcome cuMemCreate(AllocationHandle* handle, std::size_t size,
                    const AllocationProperties* properties, unsigned long long flags) {
  block_while_stuck();
  const Call call;
  check(*properties);
  require(flags == 0 && size != 0 && size % kGranularity == 0, "a size is whole granules");
  if (is_lost()) {
    return Outcome::kUnknown;
  }
  // Some of a GPU's memory is always taken.
  if (size > kMemoryBytes / 2) {
    return Outcome::kOutOfMemory;
  }
  const Heading heading{kMagic, size, gpu_of(properties->location.id), properties->handle_types};
  // New memory is not promised to be zero.
  std::string start(2 * kPage, '\x5A');
  std::memcpy(start.data(), &heading, sizeof heading);
  const int descriptor = ::memfd_create("cuda-double", MFD_CLOEXEC);
  if (::write(descriptor, start.data(), start.size()) != std::ssize(start) ||
      ::ftruncate(descriptor, static_cast<off_t>(kPage + size)) != 0) {
    return Outcome::kOutOfMemory;
  }
  *handle = make_handle(descriptor, heading);
  return Outcome::kSuccess;
}

Outcome cuMemRelease(AllocationHandle handle) {
  const Call call;
  ::close(allocation_of(handle).descriptor);
  Handles<Allocation>::destroy(&allocation_of(handle));
  return Outcome::kSuccess;
}

Outcome cuMemExportToShareableHandle(void* exported, AllocationHandle handle, int type,
                                     unsigned long long flags) {
  const Call call;
  require(
      flags == 0 && type == kHandleIsDescriptor && allocation_of(handle).heading.exportable != 0,
      "memory is exported as the kind of handle that it was created for");
  *static_cast<int*>(exported) = ::dup(allocation_of(handle).descriptor);
  return Outcome::kSuccess;
}

Outcome cuMemImportFromShareableHandle(AllocationHandle* handle, void* exported, int type) {
  const Call call;
  const auto descriptor = reinterpret_cast<std::intptr_t>(exported);
  Heading heading{};
  require(type == kHandleIsDescriptor && std::in_range<int>(descriptor) &&
              ::pread(static_cast<int>(descriptor), &heading, sizeof heading, 0) > 0 &&
              heading.magic == kMagic,
          "an exported descriptor is imported by value");
  *handle = make_handle(::fcntl(static_cast<int>(descriptor), F_DUPFD_CLOEXEC, 0), heading);
  return Outcome::kSuccess;
}

Outcome cuMemAddressReserve(Address* address, std::size_t size, std::size_t alignment, Address hint,
                            unsigned long long flags) {
  const Call call;
  require(flags == 0 && hint == 0 && size != 0 && size % kGranularity == 0 &&
              (alignment == 0 || alignment == kGranularity),
          "a reservation is whole granules");
  auto* const start = static_cast<char*>(map_nothing(nullptr, size + kGranularity));
  const std::size_t before = -reinterpret_cast<Address>(start) % kGranularity;
  ::munmap(start, before);
  ::munmap(start + before + size, kGranularity - before);
  *address = reinterpret_cast<Address>(start + before) | kDeviceBit;
  space().reservations[*address] = size;
  return Outcome::kSuccess;
}

Outcome cuMemAddressFree(Address address, std::size_t size) {
  const Call call;
  const auto freed = space().reservations.extract(address);
  require(freed && freed.mapped() == size && !overlaps_mapping(address, size),
          "a reservation is freed whole, after its mappings");
  ::munmap(host_pointer(address), size);
  return Outcome::kSuccess;
}

Outcome cuMemMap(Address address, std::size_t size, std::size_t offset, AllocationHandle handle,
                 unsigned long long flags) {
  const Call call;
  const auto& [descriptor, heading] = allocation_of(handle);
  require(flags == 0 && offset == 0 && size == heading.size && address % kGranularity == 0,
          "an allocation is mapped whole, at a granule");
  const auto after = space().reservations.upper_bound(address);
  require(after != space().reservations.begin() &&
              address + size <= std::prev(after)->first + std::prev(after)->second &&
              !overlaps_mapping(address, size),
          "a mapping lies in a free part of a reservation");
  if (::mmap(host_pointer(address), size, PROT_NONE, MAP_SHARED | MAP_FIXED, descriptor, kPage) ==
      MAP_FAILED) {
    return Outcome::kOutOfMemory;
  }
  space().mappings[address] = {size, heading.gpu};
  return Outcome::kSuccess;
}

Outcome cuMemUnmap(Address address, std::size_t size) {
  const Call call;
  const auto unmapped = space().mappings.extract(address);
  require(unmapped && unmapped.mapped().size == size, "a mapping is unmapped whole");
  for (const OpaqueStream* stream : call.context().streams) {
    for (const Work& work : stream->queue) {
      require(
          call.context().sticky != Outcome::kSuccess ||
              std::ranges::none_of(work.touches, [&](Address at) { return at - address < size; }),
          "unmapping does not wait for queued work");
    }
  }
  map_nothing(host_pointer(address), size);
  return Outcome::kSuccess;
}

Outcome cuMemSetAccess(Address address, std::size_t size, const AccessGrant* grant,
                       std::size_t count) {
  const Call call;
  const auto found = space().mappings.find(address);
  require(found != space().mappings.end() && found->second.size == size && count == 1 &&
              grant->location.type == kLocationIsDevice,
          "access is to a whole mapping");
  require(gpu_of(grant->location.id) == found->second.gpu, "these GPUs are not peers");
  found->second.protection = PROT_READ | (grant->access == Access::kReadWrite ? PROT_WRITE : 0);
  ::mprotect(host_pointer(address), size, found->second.protection);
  return Outcome::kSuccess;
}

Outcome cuMemAlloc_v2(Address* address, std::size_t size) {
  const Call call;
  void* memory = map_nothing(nullptr, size);
  ::mprotect(memory, size, PROT_READ | PROT_WRITE);
  *address = reinterpret_cast<Address>(memory) | kDeviceBit;
  space().mappings[*address] = {size, call.context().gpu, PROT_READ | PROT_WRITE};
  return Outcome::kSuccess;
}

Outcome cuMemcpyHtoDAsync_v2(Address to, const void* from, std::size_t size, StreamHandle stream) {
  const Call call;
  return enqueue(call.stream(stream),
                 copy(accessible(call, to, size, PROT_WRITE), from, size, {to}));
}

Outcome cuMemcpyDtoHAsync_v2(void* to, Address from, std::size_t size, StreamHandle stream) {
  const Call call;
  return enqueue(call.stream(stream),
                 copy(to, accessible(call, from, size, PROT_READ), size, {from}));
}

Outcome cuMemcpyDtoDAsync_v2(Address to, Address from, std::size_t size, StreamHandle stream) {
  const Call call;
  require(from + size <= to || to + size <= from, "a copy's two sides must not overlap");
  return enqueue(call.stream(stream),
                 copy(accessible(call, to, size, PROT_WRITE),
                      accessible(call, from, size, PROT_READ), size, {to, from}));
}

Outcome cuMemsetD8Async(Address to, unsigned char value, std::size_t size, StreamHandle stream) {
  const Call call;
  const auto fill = [=, memory = accessible(call, to, size, PROT_WRITE)] {
    std::memset(memory, value, size);
    return Outcome::kSuccess;
  };
  return enqueue(call.stream(stream), {fill, {to}});
}

Outcome cuMemHostRegister_v2(void* start, std::size_t size, unsigned flags) {
  const Call call;
  call.context();
  if (size == 0 || flags > 1) {
    return Outcome::kInvalidValue;
  }
  if (!space().pinned.emplace(start, size).second) {
    return kAlreadyRegistered;
  }
  record_call("cuMemHostRegister");
  return Outcome::kSuccess;
}

Outcome cuMemHostUnregister(void* start) {
  const Call call;
  const auto unpinned = space().pinned.extract(start);
  require(!unpinned.empty(), "only what is pinned can be unpinned");
  require(::msync(start, unpinned.mapped(), MS_ASYNC) == 0, "unpinning comes before unmapping");
  record_call("cuMemHostUnregister");
  return Outcome::kSuccess;
}

}  // namespace stoker::cuda
