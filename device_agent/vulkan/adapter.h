#pragma once

#include <string>

#include "api.h"
#include "stoker/backend.h"

namespace stoker::vulkan {

/// A physical device that has everything this back end needs, with its properties.
struct Adapter {
  VkPhysicalDevice handle = VK_NULL_HANDLE;
  VkPhysicalDeviceProperties properties{};
  VkPhysicalDeviceMemoryProperties memory{};
  std::vector<VkExtensionProperties> extensions{};
  VkSubgroupFeatureFlags subgroup_operations = 0;
  /// The family with the most compute queues, and how many it has.
  uint32_t queue_family = 0;
  uint32_t queue_count = 0;
  /// Whether it is Mesa's driver for the CPU, whose kernels need a `LoopGuard`.
  bool is_lavapipe = false;
  StokerDeviceInfo info{};

  bool has_extension(std::string_view name) const;
  bool is_emulated() const { return (info.flags & STOKER_DEVICE_EMULATED) != 0; }
};

/// Lists the usable devices, with discrete GPUs first and emulated ones last. The order is the same
/// in every process, so that an ordinal means the same to the supervisor and its executors. If
/// there is none, it throws a `STOKER_UNAVAILABLE` failure that says why.
std::vector<Adapter> find_adapters(const Api& api);

}  // namespace stoker::vulkan
