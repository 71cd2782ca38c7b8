#include "stream.h"

#include <algorithm>
#include <cstring>

#include "failure.h"

namespace stoker::vulkan {

Stream::Stream(Device& device, const AddressSpace& memory)
    : device_(device),
      memory_(memory),
      queue_(device.next_queue()),
      guard_memory_(Memory::scratch(device)),
      guard_(*new(guard_memory_->data()) LoopGuard()) {
  const VkCommandPoolCreateInfo pool{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                     .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                     .queueFamilyIndex = device.adapter.queue_family};
  check(device.api.CreateCommandPool(device.handle, &pool, nullptr, &pool_), "make a stream");
}

void Stream::launch(const Kernel& kernel, const StokerLaunch& launch) {
  const Api& api = device_.api;
  const Submission submission = take_submission();
  VkDescriptorSet buffers = bind_buffers(submission, kernel, launch);
  const VkCommandBufferBeginInfo once{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                      .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
  check(api.BeginCommandBuffer(submission.commands, &once), "record a launch");
  api.CmdBindPipeline(submission.commands, VK_PIPELINE_BIND_POINT_COMPUTE, kernel.pipeline());
  api.CmdBindDescriptorSets(submission.commands, VK_PIPELINE_BIND_POINT_COMPUTE, kernel.layout(), 0,
                            1, &buffers, 0, nullptr);
  push_constants(submission, kernel, launch);
  api.CmdDispatch(submission.commands, launch.grid[0], launch.grid[1], launch.grid[2]);
  // The barrier orders the queue's later launches after this one, and makes this one's writes
  // visible to them and to the host.
  const VkMemoryBarrier written{
      .sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
      .srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT,
      .dstAccessMask = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT |
                       VK_ACCESS_HOST_READ_BIT | VK_ACCESS_HOST_WRITE_BIT};
  api.CmdPipelineBarrier(submission.commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
                         VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_HOST_BIT, 0, 1,
                         &written, 0, nullptr, 0, nullptr);
  check(api.EndCommandBuffer(submission.commands), "record a launch");

  const VkSubmitInfo work{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                          .commandBufferCount = 1,
                          .pCommandBuffers = &submission.commands};
  const std::scoped_lock lock(queue_.mutex);
  check(api.QueueSubmit(queue_.handle, 1, &work, submission.ended), "submit a launch");
  running_.push_back(submission);
}

uint32_t Stream::poll() {
  for (; !running_.empty(); running_.pop_front()) {
    const VkResult state = device_.api.GetFenceStatus(device_.handle, running_.front().ended);
    if (state == VK_NOT_READY) {
      break;
    }
    check(state, "wait for a launch");
    idle_.push_back(running_.front());
  }
  if (guard_.tripped != 0) {
    throw Failure(STOKER_KERNEL_FAULT,
                  "a thread went through about 65,535 loop iterations, after which lavapipe ends "
                  "every loop early; spread the work over more threads or launches");
  }
  return static_cast<uint32_t>(running_.size());
}

Stream::Submission Stream::take_submission() {
  const Api& api = device_.api;
  Submission submission;
  if (!idle_.empty()) {
    submission = idle_.back();
    idle_.pop_back();
    check(api.ResetFences(device_.handle, 1, &submission.ended), "reset a fence");
    check(api.ResetDescriptorPool(device_.handle, submission.descriptors, 0), "reset descriptors");
    return submission;
  }
  const VkCommandBufferAllocateInfo commands{
      .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
      .commandPool = pool_,
      .level = VK_COMMAND_BUFFER_LEVEL_PRIMARY,
      .commandBufferCount = 1};
  check(api.AllocateCommandBuffers(device_.handle, &commands, &submission.commands),
        "queue a launch");
  const VkDescriptorPoolSize size{VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, kMaxParameters + 1};
  const VkDescriptorPoolCreateInfo pool{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                                        .maxSets = 1,
                                        .poolSizeCount = 1,
                                        .pPoolSizes = &size};
  check(api.CreateDescriptorPool(device_.handle, &pool, nullptr, &submission.descriptors),
        "queue a launch");
  const VkFenceCreateInfo fence{VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
  check(api.CreateFence(device_.handle, &fence, nullptr, &submission.ended), "queue a launch");
  return submission;
}

VkDescriptorBufferInfo Stream::range_of(uint64_t address, uint64_t extent, bool to_the_end) const {
  if (extent == 0) {
    // Vulkan forbids an empty range. One byte is the nearest thing, since it is too small for an
    // element of most types.
    return {memory_.placeholder().buffer(), 0, 1};
  }
  const auto [memory, offset] = memory_.find(address);
  const uint64_t most =
      std::min<uint64_t>(memory.buffer_size() - offset, device_.limits().maxStorageBufferRange);
  if (extent > most || offset % device_.limits().minStorageBufferOffsetAlignment != 0) {
    refuse("a tensor is too large to bind, or not aligned");
  }
  return {memory.buffer(), offset, to_the_end ? most : extent};
}

VkDescriptorSet Stream::bind_buffers(const Submission& submission, const Kernel& kernel,
                                     const StokerLaunch& launch) const {
  VkDescriptorSetLayout layout = kernel.set_layout();
  const VkDescriptorSetAllocateInfo wanted{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                           .descriptorPool = submission.descriptors,
                                           .descriptorSetCount = 1,
                                           .pSetLayouts = &layout};
  VkDescriptorSet set = VK_NULL_HANDLE;
  check(device_.api.AllocateDescriptorSets(device_.handle, &wanted, &set), "bind the tensors");
  const auto bind = [&](uint32_t number, const VkDescriptorBufferInfo& range) {
    const VkWriteDescriptorSet write{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                     .dstSet = set,
                                     .dstBinding = number,
                                     .descriptorCount = 1,
                                     .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                     .pBufferInfo = &range};
    device_.api.UpdateDescriptorSets(device_.handle, 1, &write, 0, nullptr);
  };
  // The device drops a write outside the bound range, so the redzones would never see it. In debug
  // mode, bind the rest of the segment too, unless the shader asks for the buffer's length.
  const bool guarded =
      STOKER_HAS(&launch, StokerLaunch, flags) && (launch.flags & STOKER_LAUNCH_GUARDED) != 0;
  const auto& bindings = kernel.reflection().bindings;
  for (std::size_t i = 0; i < bindings.size(); ++i) {
    bind(bindings[i].number,
         range_of(launch.arguments[i], launch.extents[i], guarded && !bindings[i].length_is_read));
  }
  if (const auto number = kernel.guard_binding()) {
    bind(*number, {guard_memory_->buffer(), 0, sizeof(LoopGuard)});
  }
  return set;
}

void Stream::push_constants(const Submission& submission, const Kernel& kernel,
                            const StokerLaunch& launch) const {
  const Reflection& shader = kernel.reflection();
  std::vector<std::byte> block(shader.push_bytes());
  const uint64_t* argument = launch.arguments + shader.bindings.size();
  for (const Reflection::Constant& constant : shader.constants) {
    uint64_t word = *argument++;
    if (constant.type.ends_with('*') && word != 0) {
      const auto [memory, offset] = memory_.find(word);
      word = memory.address() + offset;
    }
    std::memcpy(&block[constant.offset], &word, constant.size);
  }
  if (!block.empty()) {
    device_.api.CmdPushConstants(submission.commands, kernel.layout(), VK_SHADER_STAGE_COMPUTE_BIT,
                                 0, static_cast<uint32_t>(block.size()), block.data());
  }
}

}  // namespace stoker::vulkan
