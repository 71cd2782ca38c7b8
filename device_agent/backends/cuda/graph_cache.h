#pragma once

#include <list>
#include <mutex>
#include <vector>

#include "device_agent/backends/cuda/kernel.h"

namespace stoker::cuda {

/// The most recently launched graphs of one context, instantiated. The context must be current
/// for every call. Thread-safe.
class GraphCache {
 public:
  /// Instantiates the graph if it is new, and otherwise updates the nodes that have changed.
  Status launch(const StokerGraph& graph, StreamHandle stream);
  /// Must come before the kernel is unloaded.
  void forget(const Kernel& kernel);

 private:
  struct Node {
    const Kernel* kernel;
    NodeHandle handle;
    KernelNode shape;
    std::vector<uint64_t> arguments;
  };

  struct Instance {
    explicit Instance(uint64_t graph_key) : key(graph_key) {}
    Instance(const Instance&) = delete;
    Instance& operator=(const Instance&) = delete;
    ~Instance();

    bool has_kernels_of(const StokerGraph& wanted) const;
    Status build(const StokerGraph& wanted);
    Status update(const StokerGraph& wanted);

    const uint64_t key;
    /// Kept, since its nodes name those of `executable`.
    GraphHandle graph = nullptr;
    GraphExecHandle executable = nullptr;
    std::vector<Node> nodes;
  };

  std::mutex mutex_;
  /// The latest first.
  std::list<Instance> instances_;
};

}  // namespace stoker::cuda
