#include "kernel.h"

#include <algorithm>

#include "failure.h"
#include "loop_guard.h"

namespace stoker::vulkan {
namespace {

void check_limit(uint64_t wanted, uint64_t most, const char* what) {
  if (wanted > most) {
    refuse("it has ", wanted, " ", what, ", and the device allows ", most);
  }
}

}  // namespace

Kernel::Kernel(const Device& device, std::vector<uint32_t> words, std::string_view name)
    : device_(device),
      reflection_(reflect(words, name)),
      set_layout_(device.handle, device.api.DestroyDescriptorSetLayout),
      layout_(device.handle, device.api.DestroyPipelineLayout),
      pipeline_(device.handle, device.api.DestroyPipeline) {
  device.features.require_version(words[kVersionWord]);
  for (const spv::Capability capability : reflection_.capabilities) {
    device.features.require(capability);
  }
  if (device.adapter.is_lavapipe) {
    const auto& bindings = reflection_.bindings;
    const uint32_t unused = bindings.empty() ? 0 : bindings.back().number + 1;
    if (auto guarded = with_loop_guard(words, reflection_.function, unused)) {
      words = *std::move(guarded);
      guard_binding_ = unused;
    }
  }
  check_limits();
  make_layout();
  make_pipeline(words);
}

void Kernel::describe(StokerKernelLimits& limits) const {
  const VkPhysicalDeviceLimits& most = device_.limits();
  const auto [x, y, z] = reflection_.block;
  limits.max_block_threads = x * y * z;
  limits.max_shared_bytes = 0;
  if (STOKER_HAS(&limits, StokerKernelLimits, signature)) {
    std::ranges::copy(reflection_.block, limits.block);
    limits.bound_pointers = static_cast<uint32_t>((uint64_t{1} << reflection_.bindings.size()) - 1);
    limits.bound_alignment = static_cast<uint32_t>(most.minStorageBufferOffsetAlignment);
    limits.max_bound_bytes = most.maxStorageBufferRange;
    copy_text(limits.signature, reflection_.signature());
  }
}

void Kernel::check_limits() const {
  const VkPhysicalDeviceLimits& most = device_.limits();
  const auto [x, y, z] = reflection_.block;
  check_limit(x, most.maxComputeWorkGroupSize[0], "as local_size_x");
  check_limit(y, most.maxComputeWorkGroupSize[1], "as local_size_y");
  check_limit(z, most.maxComputeWorkGroupSize[2], "as local_size_z");
  check_limit(uint64_t{x} * y * z, most.maxComputeWorkGroupInvocations, "threads in a block");
  check_limit(reflection_.shared_bytes, most.maxComputeSharedMemorySize, "bytes of shared memory");
  check_limit(reflection_.push_bytes(), most.maxPushConstantsSize, "bytes of push constants");
  check_limit(reflection_.bindings.size(),
              most.maxPerStageDescriptorStorageBuffers - (guard_binding_ ? 1 : 0), "buffers");
}

void Kernel::make_layout() {
  std::vector<VkDescriptorSetLayoutBinding> bindings;
  const auto add = [&](uint32_t number) {
    bindings.push_back({number, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT});
  };
  for (const Reflection::Binding& binding : reflection_.bindings) {
    add(binding.number);
  }
  if (guard_binding_) {
    add(*guard_binding_);
  }
  const VkDescriptorSetLayoutCreateInfo set{
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
      .bindingCount = static_cast<uint32_t>(bindings.size()),
      .pBindings = bindings.data()};
  check(device_.api.CreateDescriptorSetLayout(device_.handle, &set, nullptr, &set_layout_.handle),
        "lay out the kernel's buffers");

  const VkPushConstantRange constants{VK_SHADER_STAGE_COMPUTE_BIT, 0,
                                      static_cast<uint32_t>(reflection_.push_bytes())};
  const VkPipelineLayoutCreateInfo layout{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                          .setLayoutCount = 1,
                                          .pSetLayouts = &set_layout_.handle,
                                          .pushConstantRangeCount = constants.size != 0 ? 1U : 0U,
                                          .pPushConstantRanges = &constants};
  check(device_.api.CreatePipelineLayout(device_.handle, &layout, nullptr, &layout_.handle),
        "lay out the kernel's parameters");
}

void Kernel::make_pipeline(std::span<const uint32_t> words) {
  const Api& api = device_.api;
  Owned<VkShaderModule> shader(device_.handle, api.DestroyShaderModule);
  const VkShaderModuleCreateInfo code{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                      .codeSize = words.size_bytes(),
                                      .pCode = words.data()};
  VkResult result = api.CreateShaderModule(device_.handle, &code, nullptr, &shader.handle);
  if (result == VK_SUCCESS) {
    const VkComputePipelineCreateInfo pipeline{
        .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                  .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                  .module = shader.handle,
                  .pName = reflection_.entry.c_str()},
        .layout = layout_.handle};
    result = api.CreateComputePipelines(device_.handle, VK_NULL_HANDLE, 1, &pipeline, nullptr,
                                        &pipeline_.handle);
  }
  if (result != VK_SUCCESS && result != VK_ERROR_DEVICE_LOST) {
    refuse("the driver refused it with VkResult ", int{result}, "; spirv-val may say why");
  }
  check(result, "compile the kernel");
}

}  // namespace stoker::vulkan
