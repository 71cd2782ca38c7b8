#include "imported_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstring>

#include "failure.h"

namespace stoker::vulkan {
namespace {

/// The inaccessible address space on each side of a mapping, which makes a nearby stray access
/// fault instead of reaching another segment.
constexpr uint64_t kGuardBytes = 2 << 20;
constexpr auto kHandleType = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;

Failure out_of_memory(const char* what, uint64_t size, int error) {
  return Failure(STOKER_OUT_OF_MEMORY, "cannot ", what, " ", size,
                 " bytes: ", std::strerror(error));
}

uint32_t coherent_types(const VkPhysicalDeviceMemoryProperties& memory) {
  uint32_t types = 0;
  for (uint32_t i = 0; i < memory.memoryTypeCount; ++i) {
    if ((memory.memoryTypes[i].propertyFlags & VK_MEMORY_PROPERTY_HOST_COHERENT_BIT) != 0) {
      types |= 1U << i;
    }
  }
  return types;
}

}  // namespace

int allocate_shared(uint64_t size) {
  const int fd = ::memfd_create("stoker-device", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (fd < 0 || ::ftruncate(fd, static_cast<off_t>(size)) != 0 ||
      ::fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    const int error = errno;
    ::close(fd);
    throw out_of_memory("allocate", size, error);
  }
  return fd;
}

Memory::Memory(const Device& device, int fd, uint64_t size, bool read_only)
    : buffer_size_(size),
      memory_(device.handle, device.api.FreeMemory),
      buffer_(device.handle, device.api.DestroyBuffer) {
  map(fd, size, device.adapter.info.granularity, read_only);
  // Extend the buffer over inaccessible pages, so that an overrun faults. That is not possible on a
  // real GPU, whose driver pins every page that it imports.
  if (device.adapter.is_emulated()) {
    buffer_size_ += device.adapter.info.granularity;
  }
  import(device);
}

std::unique_ptr<Memory> Memory::scratch(const Device& device) {
  const uint64_t size = device.adapter.info.granularity;
  const int fd = allocate_shared(size);
  auto memory = std::make_unique<Memory>(device, fd, size, false);
  ::close(fd);
  return memory;
}

void Memory::map(int fd, uint64_t size, uint64_t alignment, bool read_only) {
  const uint64_t bytes = size + (2 * (kGuardBytes + alignment));
  void* const start = ::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    throw out_of_memory("map", size, errno);
  }
  reserved_ = {start, [bytes](void* all) { ::munmap(all, bytes); }};
  const uint64_t first = reinterpret_cast<uint64_t>(start) + kGuardBytes;
  data_ = reinterpret_cast<std::byte*>((first + alignment - 1) / alignment * alignment);
  // Drivers import only writable pages. Read-only memory is therefore mapped privately, so that a
  // write to it reaches nobody else.
  if (::mmap(data_, size, PROT_READ | PROT_WRITE,
             MAP_FIXED | (read_only ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED), fd,
             0) == MAP_FAILED) {
    throw out_of_memory("map", size, errno);
  }
}

void Memory::import(const Device& device) {
  const Api& api = device.api;
  const bool addressed = device.features.has_addresses();
  const VkExternalMemoryBufferCreateInfo external{
      .sType = VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, .handleTypes = kHandleType};
  VkBufferCreateInfo buffer{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                            .pNext = &external,
                            .size = buffer_size_,
                            .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT};
  if (addressed) {
    buffer.usage |= VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
  }
  check(api.CreateBuffer(device.handle, &buffer, nullptr, &buffer_.handle), "make a buffer");

  VkMemoryRequirements needed{};
  api.GetBufferMemoryRequirements(device.handle, buffer_.handle, &needed);
  VkMemoryHostPointerPropertiesEXT offered{VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
  check(api.GetMemoryHostPointerPropertiesEXT(device.handle, kHandleType, data_, &offered),
        "import shared memory with this driver");
  const uint32_t types =
      needed.memoryTypeBits & offered.memoryTypeBits & coherent_types(device.adapter.memory);
  if (types == 0 || needed.size > buffer_size_) {
    throw Failure(STOKER_UNAVAILABLE, "this driver cannot use shared memory as a coherent buffer");
  }
  const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                        .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  const VkImportMemoryHostPointerInfoEXT pages{
      .sType = VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT,
      .pNext = addressed ? &flags : nullptr,
      .handleType = kHandleType,
      .pHostPointer = data_};
  const VkMemoryAllocateInfo allocation{
      .sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
      .pNext = &pages,
      .allocationSize = buffer_size_,
      .memoryTypeIndex = static_cast<uint32_t>(std::countr_zero(types))};
  check(api.AllocateMemory(device.handle, &allocation, nullptr, &memory_.handle),
        "import shared memory with this driver");
  check(api.BindBufferMemory(device.handle, buffer_.handle, memory_.handle, 0), "bind a buffer");
  if (addressed) {
    const VkBufferDeviceAddressInfo which{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                          .buffer = buffer_.handle};
    address_ = api.GetBufferDeviceAddress(device.handle, &which);
  }
}

Memory& AddressSpace::import(int fd, uint64_t size, bool read_only) {
  auto memory = std::make_unique<Memory>(device_, fd, size, read_only);
  const auto address = reinterpret_cast<uint64_t>(memory->data());
  const std::scoped_lock lock(mutex_);
  return *by_address_.emplace(address, std::move(memory)).first->second;
}

void AddressSpace::release(const Memory& memory) {
  std::unique_lock lock(mutex_);
  const auto released = by_address_.extract(reinterpret_cast<uint64_t>(memory.data()));
  lock.unlock();
}

AddressSpace::Place AddressSpace::find(uint64_t address) const {
  const std::scoped_lock lock(mutex_);
  const auto found = by_address_.lower_bound(address);
  if (found == by_address_.end() || address - found->first > found->second->buffer_size()) {
    refuse("an argument is outside the device's memory");
  }
  return {*found->second, address - found->first};
}

}  // namespace stoker::vulkan
