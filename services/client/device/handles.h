#pragma once

#include <mutex>

#include "services/client/device/device_memory.h"
#include "services/client/device/submitter.h"
#include "stoker/device.h"

// The objects behind the public handles of stoker/device.h. Each of them keeps its device alive. A
// queued command, which the device owns, keeps alive only buffers, kernel handles and event
// indices. None of those points back to the device, so there is no cycle of ownership.
namespace stoker {

struct Device::Impl {
  /// Hands out indices into `LaunchQueue::event_nanoseconds`. Those in `free`, and all from `used`
  /// upwards, belong to no event or queued command.
  struct EventIndices {
    std::mutex mutex;
    std::vector<uint32_t> free;
    uint32_t used = 0;
  };

  DeviceInfo info;
  std::map<std::string, std::string> passed_over;
  /// The names that came after this device's in the list of `open_first`.
  std::vector<std::string> later_choices;
  /// The agent's `launch_timeout`, or 0 for no limit.
  uint32_t launch_timeout_ms = 0;
  /// The -march value for the agent's processor, for building CPU kernels from another host.
  std::string instruction_set;
  /// Whether its driver emulates the device on the processor, as lavapipe does.
  bool emulated = false;
  Stack stack;
  std::shared_ptr<agent::AgentSession> session;
  std::shared_ptr<agent::DeviceMemory> memory;
  std::unique_ptr<agent::Submitter> submitter;
  std::shared_ptr<EventIndices> event_indices = std::make_shared<EventIndices>();
  /// It is held while a kernel loads, since the queue has room for the result of only one load.
  std::mutex loading;

  /// Waits for the work of all the user's streams, or with `Wait::kNo` returns whether it has
  /// ended.
  Result<bool> drain(agent::Submitter::Wait wait) const {
    return submitter->drain(agent::kDefaultStream, agent::kMaxStreams, wait);
  }
};

struct Tensor::Impl {
  std::shared_ptr<Device::Impl> device;
  std::shared_ptr<const agent::Buffer> buffer;
  /// Bytes from the start of the buffer. It is not 0 only for a view.
  uint64_t offset = 0;
  agent::Layout layout;

  std::byte* data() const { return buffer->data() + offset; }
};

struct Kernel::Impl {
  std::shared_ptr<Device::Impl> device;
  /// The agent's handle, from `own_kernel`.
  std::shared_ptr<const uint64_t> handle;
  std::string name;
  std::vector<Parameter> parameters;
  std::vector<std::string> parameter_names{};
  std::string log{};
  agent::KernelLimits limits{};
};

/// Owns one of the launch queue's rings, and gives it back on destruction.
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
  std::shared_ptr<const uint32_t> index;
};

namespace agent {

/// Allocates a tensor with undefined contents. If memory is short, it waits for queued launches to
/// give up their buffers, and tries again.
Result<Tensor> allocate_tensor(const std::shared_ptr<Device::Impl>& device, Layout layout,
                               std::string_view label);

/// Returns the ring of `stream`, or of the default stream if that is absent. `InvalidArgument` if
/// the stream is another device's.
Result<uint32_t> stream_index(const Device::Impl& device, const std::optional<Stream>& stream);

/// Makes the `InvalidArgument` error for a handle that came from another `Device::open`. `what`
/// begins the message, as in "the tensor".
Error wrong_device_error(std::string_view what);

}  // namespace agent
}  // namespace stoker
