#include "device_agent/backends/cuda/graph_cache.h"

#include <algorithm>
#include <span>

namespace stoker::cuda {
namespace {

constexpr std::size_t kMostInstances = 256;

const Kernel* kernel_at(const StokerGraph& graph, std::size_t node) {
  return reinterpret_cast<const Kernel*>(graph.kernels[node]);
}

}  // namespace

Status GraphCache::launch(const StokerGraph& graph, StreamHandle stream) {
  const std::scoped_lock lock(mutex_);
  const auto known = std::ranges::find_if(instances_, [&](const Instance& instance) {
    return instance.key == graph.key && instance.has_kernels_of(graph);
  });
  if (known != instances_.end()) {
    instances_.splice(instances_.begin(), instances_, known);
    STOKER_TRY(known->update(graph));
  } else {
    if (instances_.size() == kMostInstances) {
      instances_.pop_back();
    }
    STOKER_TRY(instances_.emplace_front(graph.key).build(graph));
  }
  return driver().cuGraphLaunch(instances_.front().executable, stream);
}

void GraphCache::forget(const Kernel& kernel) {
  const std::scoped_lock lock(mutex_);
  instances_.remove_if([&](const Instance& instance) {
    return std::ranges::count(instance.nodes, &kernel, &Node::kernel) != 0;
  });
}

GraphCache::Instance::~Instance() {
  // This is safe while the graph is running, since the driver lets such a launch finish.
  if (executable != nullptr) {
    driver().cuGraphExecDestroy.unchecked(executable);
  }
  if (graph != nullptr) {
    driver().cuGraphDestroy.unchecked(graph);
  }
}

bool GraphCache::Instance::has_kernels_of(const StokerGraph& wanted) const {
  bool same = nodes.size() == wanted.count;
  for (std::size_t i = 0; same && i < nodes.size(); ++i) {
    same = nodes[i].kernel == kernel_at(wanted, i);
  }
  return same;
}

Status GraphCache::Instance::build(const StokerGraph& wanted) {
  STOKER_TRY(driver().cuGraphCreate(&graph, 0));
  for (std::size_t i = 0; i < wanted.count; ++i) {
    const Kernel* kernel = kernel_at(wanted, i);
    const StokerLaunch& launch = *wanted.launches[i];
    Kernel::Pointers pointers;
    const KernelNode node = kernel->bind(launch, pointers);
    const NodeHandle* previous = nodes.empty() ? nullptr : &nodes.back().handle;
    NodeHandle added = nullptr;
    STOKER_TRY(
        driver().cuGraphAddKernelNode_v2(&added, graph, previous, nodes.empty() ? 0 : 1, &node));
    nodes.push_back(
        {kernel, added, node, {launch.arguments, launch.arguments + kernel->parameter_count()}});
  }
  return driver().cuGraphInstantiateWithFlags(&executable, graph, 0);
}

Status GraphCache::Instance::update(const StokerGraph& wanted) {
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    auto& [kernel, handle, shape, arguments] = nodes[i];
    const std::span given(wanted.launches[i]->arguments, arguments.size());
    Kernel::Pointers pointers;
    const KernelNode node = kernel->bind(*wanted.launches[i], pointers);
    if (!std::ranges::equal(given, arguments) || node.grid != shape.grid ||
        node.block != shape.block || node.shared_bytes != shape.shared_bytes) {
      // The update affects only later launches. Those already queued keep their old arguments.
      STOKER_TRY(driver().cuGraphExecKernelNodeSetParams_v2(executable, handle, &node));
      std::ranges::copy(given, arguments.begin());
      shape = node;
    }
  }
  return {};
}

}  // namespace stoker::cuda
