#pragma once

#include <list>
#include <mutex>
#include <vector>

#include "device_agent/backends/cuda/kernel.h"

namespace stoker::cuda {

/// Keeps one context's most recently launched graphs instantiated, since instantiating costs far
/// more than launching. The context must be current for every call. Thread-safe.
class GraphCache {
 public:
  /// Launches the graph on `stream`. A new graph is instantiated first, and a known one has only
  /// its changed nodes updated.
  Status launch(const StokerGraph& graph, StreamHandle stream);
  /// Drops every graph that uses the kernel. Call it before unloading the kernel.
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
    /// The graph is kept after it is instantiated, because the driver identifies the nodes of
    /// `executable` by this graph's node handles.
    GraphHandle graph = nullptr;
    GraphExecHandle executable = nullptr;
    std::vector<Node> nodes;
  };

  std::mutex mutex_;
  /// Ordered from the most recently launched to the least.
  std::list<Instance> instances_;
};

}  // namespace stoker::cuda
