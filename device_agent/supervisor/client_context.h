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

/// All that one client holds on one device. The executor is only a view of it: when one ends, the
/// next is given the same memory, kernels and queue. For the loop's thread only.
class ClientContext {
 public:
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
  int queue_descriptor() const { return queue_descriptor_->get(); }

  Result<const Allocator::Buffer*> allocate(Bytes size, std::string_view label);
  const Allocator::Buffer& attach(std::shared_ptr<const Memory> memory, Bytes size,
                                  std::string_view label);
  Status free_buffer(uint64_t handle);
  void empty_cache();
  /// The segments that the client has yet to be told to unmap.
  std::vector<uint64_t> take_released() { return std::exchange(released_, {}); }

  Result<uint64_t> add_kernel(schema::AgentAddKernel::Request::Reader request);
  /// Makes an empty model, with its files in a folder under `parent`.
  Result<uint64_t> add_model(std::string_view name, const Path& parent);
  Status append_to_model(uint64_t model, std::string_view file, ByteView bytes) {
    return kernels_.append_to_model(model, file, bytes);
  }
  /// Returns the segment that holds those weights for as long as the model lasts, or 0 if the
  /// device has none of that name.
  Result<uint64_t> attach_weights(uint64_t model, std::string_view name);
  /// Or a model.
  Status free_kernel(uint64_t handle);
  Status start_stream(uint32_t index);

  /// Kills an executor that is overdue or whose device is lost. Returns how many commands have
  /// completed since last time.
  uint64_t watch(Instant now);
  /// Drops the queued commands, binds a new executor, and returns why the last one ended. If there
  /// can be no new one, that is the next fault.
  Error recover();

  /// While paused, no launch starts.
  void set_paused(bool paused);
  bool is_running_kernel() const;

 private:
  Status bind_executor();
  void send(const Order& order, std::shared_ptr<const Fd> descriptor = nullptr);
  void send_segment_changes();
  void on_executor_end(const ExecutorProcess::Ending& ending);
  void raise(Error fault);

  ManagedDevice& device_;
  /// Who it is, for the log.
  const std::string client_;
  Allocator allocator_;
  KernelStore kernels_;
  SharedMemory queue_;
  std::shared_ptr<const Fd> queue_descriptor_;
  std::bitset<kMaxStreams> streams_ = 1U << kLoadStream | 1U << kDefaultStream;
  std::vector<uint64_t> released_;
  bool paused_ = false;
  bool runs_models_ = false;
  uint64_t counted_ = 0;

  /// Null from a fault until the client recovers.
  std::unique_ptr<ExecutorProcess> executor_;
  uint64_t last_segment_sent_ = 0;
  Watchdog watchdog_;
  std::optional<Watchdog::Overdue> overdue_;
  std::optional<Error> fault_;
};

}  // namespace stoker::agent
