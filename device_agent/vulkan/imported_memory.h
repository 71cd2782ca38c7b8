#pragma once

#include <functional>
#include <map>
#include <memory>

#include "device.h"

namespace stoker::vulkan {

/// A memfd that clients can map too.
int allocate_shared(uint64_t size);

/// A memfd's pages, mapped here and imported as one buffer.
class Memory {
 public:
  Memory(const Device& device, int fd, uint64_t size, bool read_only);
  /// A page or so, for the back end's own use.
  static std::unique_ptr<Memory> scratch(const Device& device);

  std::byte* data() const { return data_; }
  /// The whole buffer, which on an emulated device ends in pages that fault.
  uint64_t reach() const { return reach_; }
  VkBuffer buffer() const { return buffer_.handle; }
  /// Zero if the device has no buffer references.
  VkDeviceAddress address() const { return address_; }

 private:
  void map(int fd, uint64_t size, uint64_t alignment, bool read_only);
  void import(const Device& device);

  std::unique_ptr<void, std::function<void(void*)>> reserved_;
  std::byte* data_ = nullptr;
  uint64_t reach_;
  Owned<VkDeviceMemory> memory_;
  Owned<VkBuffer> buffer_;
  VkDeviceAddress address_ = 0;
};

/// An executor's imported memory. The addresses in its launches are the host's. Thread-safe.
class AddressSpace {
 public:
  struct Place {
    const Memory& memory;
    uint64_t offset;
  };

  explicit AddressSpace(const Device& device)
      : device_(device), nowhere_(Memory::scratch(device)) {}

  Memory& import(int fd, uint64_t size, bool read_only);
  void release(const Memory& memory);
  Place find(uint64_t address) const;
  /// What is bound for a tensor that is absent or empty, since something must be.
  const Memory& nowhere() const { return *nowhere_; }

 private:
  const Device& device_;
  const std::unique_ptr<Memory> nowhere_;
  mutable std::mutex mutex_;
  std::map<uint64_t, std::unique_ptr<Memory>, std::greater<>> by_address_;
};

}  // namespace stoker::vulkan
