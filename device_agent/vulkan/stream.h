#pragma once

#include "imported_memory.h"
#include "kernel.h"
#include "loop_guard.h"

namespace stoker::vulkan {

/// Runs launches in order. Each is a submission with its own fence, so that `poll` can tell which
/// have finished. One thread uses the stream, and it lasts as long as the process. Its methods
/// throw a `Failure`.
class Stream {
 public:
  Stream(Device& device, const AddressSpace& memory);

  void launch(const Kernel& kernel, const StokerLaunch& launch);
  /// Returns how many launches have not finished, without waiting.
  uint32_t poll();

 private:
  /// The Vulkan objects that one launch uses until it finishes. A later launch reuses them.
  struct Submission {
    VkCommandBuffer commands = VK_NULL_HANDLE;
    VkDescriptorPool descriptors = VK_NULL_HANDLE;
    VkFence ended = VK_NULL_HANDLE;
  };

  Submission take_submission();
  /// The range to bind for a tensor. With `to_the_end`, it extends to the end of the tensor's
  /// segment.
  VkDescriptorBufferInfo range_of(uint64_t address, uint64_t extent, bool to_the_end) const;
  VkDescriptorSet bind_buffers(const Submission& submission, const Kernel& kernel,
                               const StokerLaunch& launch) const;
  void push_constants(const Submission& submission, const Kernel& kernel,
                      const StokerLaunch& launch) const;

  const Device& device_;
  const AddressSpace& memory_;
  Device::Queue& queue_;
  const std::unique_ptr<Memory> guard_memory_;
  const volatile LoopGuard& guard_;
  VkCommandPool pool_ = VK_NULL_HANDLE;
  std::deque<Submission> running_;
  std::vector<Submission> idle_;
};

}  // namespace stoker::vulkan
