#include "shader_features.h"

#include <utility>

#include "failure.h"

namespace stoker::vulkan {

Features::Features(const Api& api, const Adapter& adapter) : adapter_(adapter) {
  if (adapter.properties.apiVersion >= VK_API_VERSION_1_3) {
    since_13_.pNext = std::exchange(core_.pNext, &since_13_);
  }
  if (adapter.has_extension(VK_EXT_SHADER_ATOMIC_FLOAT_EXTENSION_NAME)) {
    extensions_.push_back(VK_EXT_SHADER_ATOMIC_FLOAT_EXTENSION_NAME);
    atomics_.pNext = std::exchange(core_.pNext, &atomics_);
  }
  api.GetPhysicalDeviceFeatures2(adapter.handle, &core_);
  // These features cost something even when unused, so they are turned off. robustBufferAccess has
  // a cost too, but stays on because it keeps a wild index inside its client's memory.
  since_11_.protectedMemory = VK_FALSE;
  since_12_.bufferDeviceAddressCaptureReplay = VK_FALSE;
  since_12_.bufferDeviceAddressMultiDevice = VK_FALSE;
}

void Features::require_version(uint32_t version) const {
  const uint32_t newest = adapter_.properties.apiVersion >= VK_API_VERSION_1_3 ? 6 : 5;
  if (version < spirv_version(0) || version > spirv_version(newest)) {
    refuse("it is SPIR-V ", version >> 16, ".", (version >> 8) & 0xFF,
           ", and the device takes 1.0 to 1.", newest);
  }
}

void Features::require(spv::Capability capability) const {
  const VkPhysicalDeviceFeatures& core = core_.features;
  const VkSubgroupFeatureFlags subgroups = adapter_.subgroup_operations;
  switch (capability) {
#define STOKER_NEEDS(name, feature)                                                       \
  case spv::Capability##name:                                                             \
    if ((feature) == 0) {                                                                 \
      refuse("it needs the SPIR-V capability " #name ", which the device does not have"); \
    }                                                                                     \
    return;
    STOKER_NEEDS(Float16, since_12_.shaderFloat16)
    STOKER_NEEDS(Float64, core.shaderFloat64)
    STOKER_NEEDS(Int8, since_12_.shaderInt8)
    STOKER_NEEDS(Int16, core.shaderInt16)
    STOKER_NEEDS(Int64, core.shaderInt64)
    STOKER_NEEDS(Int64Atomics, since_12_.shaderBufferInt64Atomics)
    STOKER_NEEDS(AtomicFloat32AddEXT, atomics_.shaderBufferFloat32AtomicAdd)
    STOKER_NEEDS(AtomicFloat64AddEXT, atomics_.shaderBufferFloat64AtomicAdd)
    STOKER_NEEDS(StorageBuffer8BitAccess, since_12_.storageBuffer8BitAccess)
    STOKER_NEEDS(StorageBuffer16BitAccess, since_11_.storageBuffer16BitAccess)
    STOKER_NEEDS(UniformAndStorageBuffer8BitAccess, since_12_.uniformAndStorageBuffer8BitAccess)
    STOKER_NEEDS(UniformAndStorageBuffer16BitAccess, since_11_.uniformAndStorageBuffer16BitAccess)
    STOKER_NEEDS(StoragePushConstant8, since_12_.storagePushConstant8)
    STOKER_NEEDS(StoragePushConstant16, since_11_.storagePushConstant16)
    STOKER_NEEDS(VariablePointers, since_11_.variablePointers)
    STOKER_NEEDS(VariablePointersStorageBuffer, since_11_.variablePointersStorageBuffer)
    STOKER_NEEDS(PhysicalStorageBufferAddresses, since_12_.bufferDeviceAddress)
    STOKER_NEEDS(VulkanMemoryModel, since_12_.vulkanMemoryModel)
    STOKER_NEEDS(VulkanMemoryModelDeviceScope, since_12_.vulkanMemoryModelDeviceScope)
    STOKER_NEEDS(DotProduct, since_13_.shaderIntegerDotProduct)
    STOKER_NEEDS(DotProductInputAll, since_13_.shaderIntegerDotProduct)
    STOKER_NEEDS(DotProductInput4x8Bit, since_13_.shaderIntegerDotProduct)
    STOKER_NEEDS(DotProductInput4x8BitPacked, since_13_.shaderIntegerDotProduct)
    STOKER_NEEDS(GroupNonUniform, subgroups & VK_SUBGROUP_FEATURE_BASIC_BIT)
    STOKER_NEEDS(GroupNonUniformVote, subgroups & VK_SUBGROUP_FEATURE_VOTE_BIT)
    STOKER_NEEDS(GroupNonUniformArithmetic, subgroups & VK_SUBGROUP_FEATURE_ARITHMETIC_BIT)
    STOKER_NEEDS(GroupNonUniformBallot, subgroups & VK_SUBGROUP_FEATURE_BALLOT_BIT)
    STOKER_NEEDS(GroupNonUniformShuffle, subgroups & VK_SUBGROUP_FEATURE_SHUFFLE_BIT)
    STOKER_NEEDS(GroupNonUniformShuffleRelative,
                 subgroups & VK_SUBGROUP_FEATURE_SHUFFLE_RELATIVE_BIT)
    STOKER_NEEDS(GroupNonUniformClustered, subgroups & VK_SUBGROUP_FEATURE_CLUSTERED_BIT)
    STOKER_NEEDS(GroupNonUniformQuad, subgroups & VK_SUBGROUP_FEATURE_QUAD_BIT)
#undef STOKER_NEEDS
    case spv::CapabilityMatrix:
    case spv::CapabilityShader:
      return;
    default:
      refuse("it needs SPIR-V capability ", uint32_t{capability},
             ", which this back end does not enable; spirv-dis shows its name");
  }
}

}  // namespace stoker::vulkan
