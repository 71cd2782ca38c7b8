#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <string_view>
#include <vector>

namespace stoker::vulkan {

// clang-format off
#define STOKER_VULKAN_FUNCTIONS(F)                                                                \
  F(AllocateCommandBuffers) F(AllocateDescriptorSets) F(AllocateMemory) F(BeginCommandBuffer)     \
  F(BindBufferMemory) F(CmdBindDescriptorSets) F(CmdBindPipeline) F(CmdDispatch)                  \
  F(CmdPipelineBarrier) F(CmdPushConstants) F(CreateBuffer) F(CreateCommandPool)                  \
  F(CreateComputePipelines) F(CreateDescriptorPool) F(CreateDescriptorSetLayout) F(CreateDevice)  \
  F(CreateFence) F(CreatePipelineLayout) F(CreateShaderModule) F(DestroyBuffer)                   \
  F(DestroyDescriptorSetLayout) F(DestroyPipeline) F(DestroyPipelineLayout)                       \
  F(DestroyShaderModule) F(EndCommandBuffer) F(EnumerateDeviceExtensionProperties)                \
  F(EnumeratePhysicalDevices) F(FreeMemory) F(GetBufferDeviceAddress)                             \
  F(GetBufferMemoryRequirements) F(GetDeviceQueue) F(GetFenceStatus)                              \
  F(GetMemoryHostPointerPropertiesEXT) F(GetPhysicalDeviceFeatures2)                              \
  F(GetPhysicalDeviceMemoryProperties) F(GetPhysicalDeviceProperties)                             \
  F(GetPhysicalDeviceProperties2) F(GetPhysicalDeviceQueueFamilyProperties) F(QueueSubmit)        \
  F(ResetDescriptorPool) F(ResetFences) F(UpdateDescriptorSets)
// clang-format on

/// A Vulkan instance and its functions. The loader is opened at run time, so that the plug-in also
/// loads on a host without Vulkan. The instance is never destroyed.
struct Api {
  /// Throws a `STOKER_UNAVAILABLE` failure if the host has no loader, or no driver.
  Api();

  VkInstance instance = VK_NULL_HANDLE;
#define STOKER_DECLARE(name) PFN_vk##name name = nullptr;
  STOKER_VULKAN_FUNCTIONS(STOKER_DECLARE)
#undef STOKER_DECLARE
};

/// Throws a `Failure` unless `result` is a success. `what` completes a message that begins with
/// "cannot", as in "make a buffer".
void check(VkResult result, std::string_view what);

/// Calls one of Vulkan's listing functions twice, for the count and then for the items.
template <class Item, class Function, class... Arguments>
std::vector<Item> enumerate(Function function, Arguments... arguments) {
  uint32_t count = 0;
  function(arguments..., &count, nullptr);
  std::vector<Item> items(count);
  if (count != 0) {
    function(arguments..., &count, items.data());
  }
  items.resize(count);
  return items;
}

/// Owns one Vulkan object, and destroys it with the given function. Create the object into
/// `handle`.
template <class Handle>
class Owned {
 public:
  using Destroy = void (*)(VkDevice, Handle, const VkAllocationCallbacks*);

  Owned(VkDevice device, Destroy destroy) : device_(device), destroy_(destroy) {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() { destroy_(device_, handle, nullptr); }

  Handle handle = VK_NULL_HANDLE;

 private:
  VkDevice device_;
  Destroy destroy_;
};

}  // namespace stoker::vulkan
