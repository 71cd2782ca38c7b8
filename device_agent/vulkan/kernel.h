#pragma once

#include <optional>

#include "device.h"
#include "reflection.h"

namespace stoker::vulkan {

/// A compute pipeline. It never changes, so streams share it.
class Kernel {
 public:
  /// Refuses a shader that is beyond the device.
  Kernel(const Device& device, std::vector<uint32_t> words, std::string_view name);

  const Reflection& reflection() const { return reflection_; }
  /// Where it takes a `LoopGuard`, if it does.
  std::optional<uint32_t> guard_binding() const { return guard_binding_; }
  VkDescriptorSetLayout set_layout() const { return set_layout_.handle; }
  VkPipelineLayout layout() const { return layout_.handle; }
  VkPipeline pipeline() const { return pipeline_.handle; }
  void describe(StokerKernelLimits& limits) const;

 private:
  void check_limits() const;
  void make_layout();
  void make_pipeline(std::span<const uint32_t> words);

  const Device& device_;
  const Reflection reflection_;
  std::optional<uint32_t> guard_binding_;
  Owned<VkDescriptorSetLayout> set_layout_;
  Owned<VkPipelineLayout> layout_;
  Owned<VkPipeline> pipeline_;
};

}  // namespace stoker::vulkan
