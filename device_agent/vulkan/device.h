#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "shader_features.h"

namespace stoker::vulkan {

/// An executor's logical device. It is thread-safe, and lasts as long as the process.
class Device {
 public:
  /// Vulkan requires that one thread submits to a queue at a time, so hold `mutex` to submit.
  struct Queue {
    VkQueue handle = VK_NULL_HANDLE;
    std::mutex mutex;
  };

  /// Opens the device with that index in `find_adapters`, or throws a `Failure`.
  explicit Device(uint32_t ordinal);

  /// Hands out the queues in turn, so that streams share one only when there are too few.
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
