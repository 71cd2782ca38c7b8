#pragma once

#include "imported_memory.h"
#include "kernel.h"
#include "loop_guard.h"

namespace stoker::vulkan {

/// Launches in order, each a submission of its own. For one thread, and never destroyed.
class Stream {
 public:
  Stream(Device& device, const AddressSpace& memory);

  void launch(const Kernel& kernel, const StokerLaunch& launch);
  /// The launches that have not ended.
  uint32_t poll();

 private:
  /// What a launch holds until it ends.
  struct Slot {
    VkCommandBuffer commands = VK_NULL_HANDLE;
    VkDescriptorPool descriptors = VK_NULL_HANDLE;
    VkFence ended = VK_NULL_HANDLE;
  };

  Slot take_slot();
  VkDescriptorBufferInfo range_of(uint64_t address, uint64_t extent, bool to_the_end) const;
  VkDescriptorSet bind_buffers(const Slot& slot, const Kernel& kernel,
                               const StokerLaunch& launch) const;
  void push_constants(const Slot& slot, const Kernel& kernel, const StokerLaunch& launch) const;

  const Device& device_;
  const AddressSpace& memory_;
  Device::Queue& queue_;
  const std::unique_ptr<Memory> guard_memory_;
  const volatile LoopGuard& guard_;
  VkCommandPool pool_ = VK_NULL_HANDLE;
  std::deque<Slot> running_;
  std::vector<Slot> idle_;
};

}  // namespace stoker::vulkan
