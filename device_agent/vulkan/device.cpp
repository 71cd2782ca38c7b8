#include "device.h"

#include "failure.h"

namespace stoker::vulkan {
namespace {

Adapter adapter_at(const Api& api, uint32_t ordinal) {
  std::vector<Adapter> adapters = find_adapters(api);
  if (ordinal >= adapters.size()) {
    throw Failure(STOKER_UNAVAILABLE, "the Vulkan drivers no longer list it; restart the agent");
  }
  return std::move(adapters[ordinal]);
}

}  // namespace

Device::Device(uint32_t ordinal) : adapter(adapter_at(api, ordinal)), features(api, adapter) {
  const std::vector<float> priorities(adapter.queue_count, 1.0F);
  const VkDeviceQueueCreateInfo queues{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                       .queueFamilyIndex = adapter.queue_family,
                                       .queueCount = adapter.queue_count,
                                       .pQueuePriorities = priorities.data()};
  const VkDeviceCreateInfo wanted{
      .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
      .pNext = features.chain(),
      .queueCreateInfoCount = 1,
      .pQueueCreateInfos = &queues,
      .enabledExtensionCount = static_cast<uint32_t>(features.extensions().size()),
      .ppEnabledExtensionNames = features.extensions().data()};
  check(api.CreateDevice(adapter.handle, &wanted, nullptr, &handle), "open the device");
  for (uint32_t i = 0; i < adapter.queue_count; ++i) {
    api.GetDeviceQueue(handle, adapter.queue_family, i, &queues_.emplace_back().handle);
  }
}

}  // namespace stoker::vulkan
