#include "adapter.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <thread>
#include <tuple>

#include "failure.h"

namespace stoker::vulkan {
namespace {

/// Tensors live in host memory that the driver imports, and it may import no more than the size of
/// its host-cached heap.
uint64_t importable_bytes(const VkPhysicalDeviceMemoryProperties& memory) {
  const uint64_t host = static_cast<uint64_t>(::sysconf(_SC_PHYS_PAGES)) * ::getpagesize();
  for (uint32_t i = 0; i < memory.memoryTypeCount; ++i) {
    if ((memory.memoryTypes[i].propertyFlags & VK_MEMORY_PROPERTY_HOST_CACHED_BIT) != 0) {
      return std::min(host, memory.memoryHeaps[memory.memoryTypes[i].heapIndex].size);
    }
  }
  return host;
}

void describe(const Api& api, Adapter& adapter) {
  VkPhysicalDeviceExternalMemoryHostPropertiesEXT importing{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_MEMORY_HOST_PROPERTIES_EXT};
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the driver fills it in.
  VkPhysicalDeviceVulkan12Properties since_12{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES, .pNext = &importing};
  VkPhysicalDeviceVulkan11Properties since_11{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES, .pNext = &since_12};
  VkPhysicalDeviceProperties2 all{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
                                  .pNext = &since_11};
  api.GetPhysicalDeviceProperties2(adapter.handle, &all);
  api.GetPhysicalDeviceMemoryProperties(adapter.handle, &adapter.memory);
  adapter.subgroup_operations = since_11.subgroupSupportedOperations;
  adapter.is_lavapipe = since_12.driverID == VK_DRIVER_ID_MESA_LLVMPIPE;

  const VkPhysicalDeviceLimits& limits = adapter.properties.limits;
  const bool emulated = adapter.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
  StokerDeviceInfo& info = adapter.info;
  info = {
      .struct_size = sizeof info,
      .target = "vulkan",
      .memory_kind = STOKER_MEMORY_HOST,
      .driver_version = adapter.properties.driverVersion,
      .memory_bytes = importable_bytes(adapter.memory),
      .granularity = std::max<uint64_t>(importing.minImportedHostPointerAlignment, ::getpagesize()),
      // Vulkan has no portable way to count a GPU's compute units.
      .compute_units = emulated ? std::thread::hardware_concurrency() : 0,
      .max_block_threads = limits.maxComputeWorkGroupInvocations,
      .max_shared_bytes = limits.maxComputeSharedMemorySize,
      .flags = emulated ? STOKER_DEVICE_EMULATED : 0};
  copy_text(info.model, adapter.properties.deviceName);
  std::ranges::copy(since_11.deviceUUID, info.uuid);
  std::ranges::copy(limits.maxComputeWorkGroupCount, info.max_grid);
  std::ranges::copy(limits.maxComputeWorkGroupSize, info.max_block);
}

/// Fills in the adapter. Returns the name of a requirement that it lacks, or null if it is usable.
const char* query_adapter(const Api& api, Adapter& adapter) {
  api.GetPhysicalDeviceProperties(adapter.handle, &adapter.properties);
  if (adapter.properties.apiVersion < VK_API_VERSION_1_2) {
    return "Vulkan 1.2";
  }
  adapter.extensions = enumerate<VkExtensionProperties>(api.EnumerateDeviceExtensionProperties,
                                                        adapter.handle, nullptr);
  if (!adapter.has_extension(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME)) {
    return VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME;
  }
  const auto families = enumerate<VkQueueFamilyProperties>(
      api.GetPhysicalDeviceQueueFamilyProperties, adapter.handle);
  for (uint32_t i = 0; i < families.size(); ++i) {
    if ((families[i].queueFlags & VK_QUEUE_COMPUTE_BIT) != 0 &&
        families[i].queueCount > adapter.queue_count) {
      adapter.queue_family = i;
      adapter.queue_count = families[i].queueCount;
    }
  }
  if (adapter.queue_count == 0) {
    return "a compute queue";
  }
  describe(api, adapter);
  return nullptr;
}

}  // namespace

bool Adapter::has_extension(std::string_view name) const {
  return std::ranges::any_of(extensions,
                             [name](const auto& each) { return name == each.extensionName; });
}

std::vector<Adapter> find_adapters(const Api& api) {
  std::vector<Adapter> usable;
  std::string reasons;
  for (VkPhysicalDevice handle :
       enumerate<VkPhysicalDevice>(api.EnumeratePhysicalDevices, api.instance)) {
    Adapter adapter{handle};
    if (const char* lacking = query_adapter(api, adapter)) {
      reasons.append(reasons.empty() ? "" : "; ").append(adapter.properties.deviceName);
      reasons.append(" lacks ").append(lacking);
    } else {
      usable.push_back(std::move(adapter));
    }
  }
  if (usable.empty()) {
    throw Failure(STOKER_UNAVAILABLE, reasons.empty() ? "no Vulkan driver lists one" : reasons);
  }
  std::ranges::stable_sort(usable, {}, [](const Adapter& each) {
    return std::tuple(each.is_emulated(),
                      each.properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
                      std::to_array(each.info.uuid));
  });
  return usable;
}

}  // namespace stoker::vulkan
