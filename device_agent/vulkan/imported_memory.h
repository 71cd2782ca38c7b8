#pragma once

#include <functional>
#include <map>
#include <memory>

#include "device.h"

namespace stoker::vulkan {

/// Creates a memfd of `size` bytes, which clients and executors can map. The caller owns the
/// descriptor.
int allocate_shared(uint64_t size);

/// A memfd's pages, mapped into this process and imported into the device as one buffer.
class Memory {
 public:
  /// Does not take over `fd`. Throws a `Failure` if the driver cannot import the pages.
  Memory(const Device& device, int fd, uint64_t size, bool read_only);
  /// Allocates the smallest importable memory, usually one page, for the back end's own use.
  static std::unique_ptr<Memory> scratch(const Device& device);

  std::byte* data() const { return data_; }
  /// The size of the Vulkan buffer in bytes. On an emulated device that includes inaccessible pages
  /// after the data, so that an overrun faults.
  uint64_t buffer_size() const { return buffer_size_; }
  VkBuffer buffer() const { return buffer_.handle; }
  /// The address by which shaders reach the buffer, or 0 if the device has no buffer references.
  VkDeviceAddress address() const { return address_; }

 private:
  void map(int fd, uint64_t size, uint64_t alignment, bool read_only);
  void import(const Device& device);

  std::unique_ptr<void, std::function<void(void*)>> reserved_;
  std::byte* data_ = nullptr;
  uint64_t buffer_size_;
  Owned<VkDeviceMemory> memory_;
  Owned<VkBuffer> buffer_;
  VkDeviceAddress address_ = 0;
};

/// All the memory that an executor has imported. A launch names its tensors by host address, and
/// this finds the Vulkan buffer for each. The device must outlive it. Thread-safe.
class AddressSpace {
 public:
  struct Place {
    const Memory& memory;
    uint64_t offset;
  };

  explicit AddressSpace(const Device& device)
      : device_(device), placeholder_(Memory::scratch(device)) {}

  /// The result is valid until it is passed to `release`.
  Memory& import(int fd, uint64_t size, bool read_only);
  void release(const Memory& memory);
  /// Throws a `Failure` if the address lies in no imported memory.
  Place find(uint64_t address) const;
  /// The memory to bind for an absent or empty tensor, since Vulkan needs a buffer at every
  /// binding.
  const Memory& placeholder() const { return *placeholder_; }

 private:
  const Device& device_;
  const std::unique_ptr<Memory> placeholder_;
  mutable std::mutex mutex_;
  std::map<uint64_t, std::unique_ptr<Memory>, std::greater<>> by_address_;
};

}  // namespace stoker::vulkan
