#pragma once

#include <condition_variable>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "common/files/file_system.h"
#include "device_agent/executor/resource_table.h"
#include "device_agent/executor/torch_runtime.h"
#include "services/contracts/device/model_frame.h"

namespace stoker::agent {

/// The models that an executor has been given, each loaded at its first use. As in
/// `ResourceTable`, a lookup waits for the order. Thread-safe.
class ModelTable {
 public:
  /// What a stream keeps from a run until it is collected.
  using Pending = std::unique_ptr<libtorch::Outputs>;

  ModelTable(ResourceTable& resources, Path libtorch, dlpack::Device device)
      : resources_(resources), libtorch_(std::move(libtorch)), device_(device) {}

  void add(uint64_t id, Path folder);
  void drop(uint64_t id);
  /// Does one `Operation::kModel`. A model's refusal goes into the frame, and is no failure here.
  Status perform(const QueuedCommand& command, Pending& pending);
  /// Gives back the memory that calls have worked in. False if one is running.
  bool rest();

 private:
  struct Model {
    Path folder;
    std::mutex loading;
    std::unique_ptr<libtorch::Runner> runner;
  };

  Status take_step(const QueuedCommand& command, std::vector<PlacedTensor>& tensors,
                   Pending& pending);
  Result<libtorch::Runner*> runner_of(uint64_t id);
  Result<std::unique_ptr<libtorch::Runner>> load(const Path& folder);
  /// The result points into `placed`.
  dlpack::Tensor view_of(const PlacedTensor& placed);

  ResourceTable& resources_;
  const Path libtorch_;
  const dlpack::Device device_;
  std::shared_mutex running_;
  std::mutex mutex_;
  std::condition_variable added_;
  std::unordered_map<uint64_t, Model> models_;
};

}  // namespace stoker::agent
