#pragma once

#include <mutex>

#include "services/client/device/device_memory.h"
#include "services/client/device/submitter.h"
#include "stoker/device.h"

// What the handles of stoker/device.h point to. A queued command holds buffers, kernel handles and
// event slots, and none of those holds the device, so that there is no cycle.
namespace stoker {

struct Device::Impl {
  /// Indices into `LaunchQueue::event_nanoseconds` that no event or queued command has.
  struct EventSlots {
    std::mutex mutex;
    std::vector<uint32_t> free;
    uint32_t used = 0;
  };

  DeviceInfo info;
  std::map<std::string, std::string> passed_over;
  uint32_t launch_timeout_ms = 0;
  std::string instruction_set;
  bool emulated = false;
  Stack stack;
  std::shared_ptr<agent::AgentSession> session;
  std::shared_ptr<agent::DeviceMemory> memory;
  std::unique_ptr<agent::Submitter> submitter;
  std::shared_ptr<EventSlots> event_slots = std::make_shared<EventSlots>();
  /// The queue has one place for a load's outcome.
  std::mutex loading;

  Result<bool> drain(agent::Submitter::Wait wait) const {
    return submitter->drain(agent::kDefaultStream, agent::kMaxStreams, wait);
  }
};

struct Tensor::Impl {
  std::shared_ptr<Device::Impl> device;
  std::shared_ptr<const agent::Buffer> buffer;
  uint64_t offset = 0;
  agent::Layout layout;

  std::byte* data() const { return buffer->data() + offset; }
};

struct Kernel::Impl {
  std::shared_ptr<Device::Impl> device;
  std::shared_ptr<const uint64_t> handle;
  std::string name;
  std::vector<Parameter> parameters;
  agent::KernelLimits limits{};
};

struct Stream::Impl {
  Impl(std::shared_ptr<Device::Impl> owner, uint32_t stream)
      : device(std::move(owner)), index(stream) {}
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() { device->submitter->release_stream(index); }

  std::shared_ptr<Device::Impl> device;
  uint32_t index;
};

struct Event::Impl {
  std::shared_ptr<Device::Impl> device;
  agent::Submitter::Position position;
  std::shared_ptr<const uint32_t> slot;
};

namespace agent {

Result<Tensor> allocate_tensor(const std::shared_ptr<Device::Impl>& device, Layout layout,
                               std::string_view label);

/// The index of the stream, or of the default one. `InvalidArgument` if it is another device's.
Result<uint32_t> stream_index(const Device::Impl& device, const std::optional<Stream>& stream);

/// `InvalidArgument` saying that `what` came from another `Device::open`.
Error foreign(std::string_view what);

}  // namespace agent
}  // namespace stoker
