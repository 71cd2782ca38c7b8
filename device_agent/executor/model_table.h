#pragma once

#include <condition_variable>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "common/files/file_system.h"
#include "device_agent/executor/model_runner.h"
#include "device_agent/executor/resource_table.h"
#include "services/contracts/device/model_frame.h"

namespace stoker::agent {

/// Where the libraries that run models are. Each is empty if the agent did not find it.
struct ModelRuntimes {
  /// The folder of PyTorch's libraries.
  Path libtorch;
  /// ONNX Runtime's library itself.
  Path onnxruntime;
};

/// The models that an executor has been given. Each is loaded at its first use. A command can
/// arrive before the control message that adds its model, so a lookup waits for that, as in
/// `ResourceTable`. The resources must outlive the table. Thread-safe.
class ModelTable {
 public:
  /// The outputs of a `ModelStep::kRun`, which the stream keeps until the `kCollect` that follows.
  using Pending = std::unique_ptr<ModelOutputs>;

  ModelTable(ResourceTable& resources, ModelRuntimes runtimes, dlpack::Device device)
      : resources_(resources), runtimes_(std::move(runtimes)), device_(device) {}

  void add(uint64_t id, Path folder);
  void drop(uint64_t id);
  /// Runs one `Operation::kModel` command, and writes the answer into the command's frame. The
  /// model's own errors go into the frame too. This fails only if the frame cannot be read or
  /// written.
  Status perform(const QueuedCommand& command, Pending& pending);
  /// Returns the heap memory that earlier calls freed to the system. If a call is running, it does
  /// nothing and returns false.
  bool release_heap();

 private:
  struct Model {
    Path folder;
    std::mutex loading;
    std::unique_ptr<ModelRunner> runner;
  };

  /// `tensors` holds the frame's tensors on entry, and those to write back on return.
  Status run_step(const QueuedCommand& command, std::vector<PlacedTensor>& tensors,
                  Pending& pending);
  Result<ModelRunner*> runner_of(uint64_t id, ModelEngine engine);
  Result<std::unique_ptr<ModelRunner>> load_package(const Path& folder);
  Result<std::unique_ptr<ModelRunner>> load_onnx_model(const Path& folder, ModelEngine engine);
  /// The result borrows its shape and strides from `placed`.
  dlpack::Tensor view_of(const PlacedTensor& placed);

  ResourceTable& resources_;
  const ModelRuntimes runtimes_;
  const dlpack::Device device_;
  /// Each call holds it shared, so that `release_heap` can tell when none is running.
  std::shared_mutex running_;
  std::mutex mutex_;
  std::condition_variable added_;
  std::unordered_map<uint64_t, Model> models_;
};

}  // namespace stoker::agent
