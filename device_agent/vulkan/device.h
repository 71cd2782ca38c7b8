#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "shader_features.h"

namespace stoker::vulkan {

/// An executor's logical device. Thread-safe, and never destroyed.
class Device {
 public:
  struct Queue {
    VkQueue handle = VK_NULL_HANDLE;
    std::mutex mutex;
  };

  explicit Device(uint32_t ordinal);

  /// Each in turn, so that streams share a queue only when there are too few.
  Queue& next_queue() { return queues_[taken_++ % queues_.size()]; }
  const VkPhysicalDeviceLimits& limits() const { return adapter.properties.limits; }

  const Api api;
  const Adapter adapter;
  const Features features;
  VkDevice handle = VK_NULL_HANDLE;

 private:
  std::deque<Queue> queues_;
  std::atomic<std::size_t> taken_ = 0;
};

}  // namespace stoker::vulkan
