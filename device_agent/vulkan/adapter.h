#pragma once

#include <string>

#include "api.h"
#include "stoker/backend.h"

namespace stoker::vulkan {

/// A physical device that this back end can use.
struct Adapter {
  VkPhysicalDevice handle = VK_NULL_HANDLE;
  VkPhysicalDeviceProperties properties{};
  VkPhysicalDeviceMemoryProperties memory{};
  std::vector<VkExtensionProperties> extensions{};
  VkSubgroupFeatureFlags subgroup_operations = 0;
  uint32_t queue_family = 0;
  uint32_t queue_count = 0;
  bool is_lavapipe = false;
  StokerDeviceInfo info{};

  bool has_extension(std::string_view name) const;
  bool is_emulated() const { return (info.flags & STOKER_DEVICE_EMULATED) != 0; }
};

/// Discrete GPUs first and emulated ones last, in an order that is the same in every process.
/// Never empty: `STOKER_UNAVAILABLE` says why there is none.
std::vector<Adapter> find_adapters(const Api& api);

}  // namespace stoker::vulkan
