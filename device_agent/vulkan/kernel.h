#pragma once

#include <optional>

#include "device.h"
#include "reflection.h"

namespace stoker::vulkan {

/// A compute shader, compiled into a pipeline. It never changes, so streams may share it. The
/// device must outlive it.
class Kernel {
 public:
  /// Compiles the entry point `name` of the SPIR-V in `words`. Throws a `Failure` if the shader
  /// needs a feature or a limit that the device lacks.
  Kernel(const Device& device, std::vector<uint32_t> words, std::string_view name);

  const Reflection& reflection() const { return reflection_; }
  /// The binding at which a launch must supply a `LoopGuard`, if the shader was given one.
  std::optional<uint32_t> guard_binding() const { return guard_binding_; }
  VkDescriptorSetLayout set_layout() const { return set_layout_.handle; }
  VkPipelineLayout layout() const { return layout_.handle; }
  VkPipeline pipeline() const { return pipeline_.handle; }
  /// Fills in as much of `limits` as its `struct_size` covers.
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
