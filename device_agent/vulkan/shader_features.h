#pragma once

#include "adapter.h"
#include "spirv_module.h"

namespace stoker::vulkan {

/// All that an adapter offers to shaders. Nearly all is enabled, since a device is made before its
/// kernels are known.
class Features {
 public:
  Features(const Api& api, const Adapter& adapter);
  Features(const Features&) = delete;
  Features& operator=(const Features&) = delete;

  /// These two are for `VkDeviceCreateInfo`.
  const void* chain() const { return &core_; }
  const std::vector<const char*>& extensions() const { return extensions_; }

  bool has_addresses() const { return since_12_.bufferDeviceAddress != VK_FALSE; }
  /// Each refuses, and names, what a shader may not use here.
  void require_version(uint32_t version) const;
  void require(spv::Capability capability) const;

 private:
  const Adapter& adapter_;
  std::vector<const char*> extensions_{VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME};
  VkPhysicalDeviceShaderAtomicFloatFeaturesEXT atomics_{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_ATOMIC_FLOAT_FEATURES_EXT};
  VkPhysicalDeviceVulkan13Features since_13_{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  VkPhysicalDeviceVulkan12Features since_12_{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceVulkan11Features since_11_{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES,
                                             &since_12_};
  VkPhysicalDeviceFeatures2 core_{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &since_11_};
};

}  // namespace stoker::vulkan
