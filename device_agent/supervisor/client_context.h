#pragma once

#include <bitset>
#include <memory>
#include <optional>

#include "common/shared_memory.h"
#include "device_agent/memory/allocator.h"
#include "device_agent/supervisor/kernel_store.h"
#include "device_agent/supervisor/managed_device.h"
#include "device_agent/supervisor/watchdog.h"

namespace stoker::agent {

/// Everything that one client holds on one device: its memory, kernels, models, streams and launch
/// queue, and the executor that runs them.
///
/// The supervisor keeps the authoritative copy here and forwards each change to the executor. So
/// when an executor crashes or is killed, its replacement is given the same resources, and the
/// client loses only its queued commands.
///
/// The device and the clock must outlive the context. Use it only on the event loop's thread.
class ClientContext {
 public:
  /// Where a kernel with debug information crashed, as in `AgentRecover`'s reply.
  struct CrashSite {
    std::string binary;
    std::vector<uint64_t> frames;
  };

  /// Creates the launch queue and binds an executor to it. `client` names the client in the log.
  static Result<std::unique_ptr<ClientContext>> open(ManagedDevice& device,
                                                     Allocator::Options options, const Clock& clock,
                                                     std::string client);
  ClientContext(ManagedDevice& device, Allocator::Options options, const Clock& clock,
                std::string client)
      : device_(device), client_(std::move(client)), allocator_(device, options, clock) {}
  ~ClientContext();

  ManagedDevice& device() const { return device_; }
  const Allocator& allocator() const { return allocator_; }
  LaunchQueue& queue() const { return *reinterpret_cast<LaunchQueue*>(queue_.data()); }
  /// The launch queue's shared memory, for the client to map. The context keeps ownership.
  int queue_descriptor() const { return queue_descriptor_->get(); }

  /// This and the next three do what the `Allocator`'s methods do, and then tell the executor which
  /// segments to map or unmap.
  Result<const Allocator::Buffer*> allocate(Bytes size, std::string_view label);
  const Allocator::Buffer& attach(std::shared_ptr<const Memory> memory, Bytes size,
                                  std::string_view label);
  Status free_buffer(uint64_t handle);
  void empty_cache();
  /// Returns the segments released since the last call, which the client should now unmap.
  std::vector<uint64_t> take_released() { return std::exchange(released_, {}); }

  /// Stores a kernel's binary, passes it to the executor, and returns its handle.
  Result<uint64_t> add_kernel(schema::AgentAddKernel::Request::Reader request);
  /// Creates an empty model, whose files will be in a new folder under `parent`, and returns its
  /// handle.
  Result<uint64_t> add_model(std::string_view name, const Path& parent, bool needs_libtorch);
  Status append_to_model(uint64_t model, std::string_view file, ByteView bytes) {
    return kernels_.append_to_model(model, file, bytes);
  }
  /// Gives the model the device's weights of that name, and returns the segment that holds them for
  /// as long as the model exists. Returns 0 if the device has no such weights.
  Result<uint64_t> attach_weights(uint64_t model, std::string_view name);
  /// Frees a kernel or a model, which share one series of handles.
  Status free_kernel(uint64_t handle);
  /// Has the executor start a thread that runs the commands of ring `index`.
  Status start_stream(uint32_t index);

  /// Kills the executor if a command is overdue or the device is lost, and returns how many
  /// commands have completed since the last call. Call it periodically.
  uint64_t watch(Instant now);
  /// Drops the queued commands, binds a new executor, and returns the error that ended the last
  /// one. If no executor can be started, the queue is marked as faulted again with that error.
  Error recover();
  /// Returns the site of the last crash, once. It is empty if that is not known.
  CrashSite take_crash_site();

  /// While the client is paused its executor starts no launch, though running ones go on.
  void set_paused(bool paused);
  bool is_running_kernel() const;

 private:
  /// Takes an executor from the pool, and sends it everything that the client holds.
  Status bind_executor();
  /// Does nothing while there is no executor, since `bind_executor` sends everything again.
  void send(const ControlMessage& message, std::shared_ptr<const Fd> descriptor = nullptr);
  void send_segment_changes();
  void on_executor_end(const ExecutorProcess::Ending& ending);
  /// Records the fault, marks the queue as faulted, and wakes the client's waiting threads.
  void set_fault(Error fault);

  ManagedDevice& device_;
  /// The client's name in the log.
  const std::string client_;
  Allocator allocator_;
  KernelStore kernels_;
  SharedMemory queue_;
  std::shared_ptr<const Fd> queue_descriptor_;
  std::bitset<kMaxStreams> streams_ = 1U << kLoadStream | 1U << kDefaultStream;
  std::vector<uint64_t> released_;
  bool paused_ = false;
  bool uses_libtorch_ = false;
  /// The sum of the rings' completed counts at the last `watch`.
  uint64_t counted_ = 0;

  /// It is null from a fault until the client recovers.
  std::unique_ptr<ExecutorProcess> executor_;
  uint64_t last_segment_sent_ = 0;
  Watchdog watchdog_;
  /// Set once the executor has been killed for a timeout, to explain its end.
  std::optional<Watchdog::Overdue> overdue_;
  std::optional<Error> fault_;
  std::optional<CrashReport> crash_;
};

}  // namespace stoker::agent
