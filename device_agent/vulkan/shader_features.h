#pragma once

#include "adapter.h"
#include "spirv_module.h"

namespace stoker::vulkan {

/// The optional features that an adapter offers to shaders. Nearly all of them are enabled, because
/// the logical device is created before any kernel is known. The adapter must outlive this.
class Features {
 public:
  Features(const Api& api, const Adapter& adapter);
  Features(const Features&) = delete;
  Features& operator=(const Features&) = delete;

  /// This and `extensions` go into `VkDeviceCreateInfo`, as its `pNext` and its extension names.
  const void* chain() const { return &core_; }
  const std::vector<const char*>& extensions() const { return extensions_; }

  /// Whether shaders can use buffer references.
  bool has_addresses() const { return since_12_.bufferDeviceAddress != VK_FALSE; }
  /// This and `require` throw a `Failure` that names the SPIR-V version or capability, if the
  /// device does not support it.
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
