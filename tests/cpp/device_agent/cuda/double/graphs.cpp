// Graphs of kernels. Of the nodes that are ready the last one runs, so a missing edge shows.
#include <algorithm>

#include "tests/cpp/device_agent/cuda/double/driver.h"

namespace stoker::cuda {

struct OpaqueNode {
  OpaqueGraph* graph;
  OpaqueFunction* function;
  std::vector<OpaqueNode*> after;
  Work work;
};

struct OpaqueGraph {
  std::vector<OpaqueNode*> nodes;
};

struct OpaqueGraphExec {
  OpaqueGraph* graph;
  std::vector<OpaqueNode*> order{};
  std::map<OpaqueNode*, Work> work{};
};

Outcome cuGraphCreate(GraphHandle* graph, unsigned flags) {
  const Call call;
  require(flags == 0, "a graph takes no flags");
  *graph = Handles<OpaqueGraph>::make({});
  return Outcome::kSuccess;
}

Outcome cuGraphDestroy(GraphHandle graph) {
  const Call call;
  for (OpaqueNode* node : Handles<OpaqueGraph>::at(graph).nodes) {
    --node->function->nodes;
    Handles<OpaqueNode>::destroy(node);
  }
  Handles<OpaqueGraph>::destroy(graph);
  return Outcome::kSuccess;
}

Outcome cuGraphAddKernelNode_v2(NodeHandle* handle, GraphHandle graph, const NodeHandle* after,
                                std::size_t count, const KernelNode* kernel) {
  const Call call;
  OpaqueNode node{graph, kernel->function, {after, after + count}, {}};
  for (OpaqueNode* earlier : node.after) {
    require(Handles<OpaqueNode>::at(earlier).graph == graph, "an edge stays within its graph");
  }
  const Outcome prepared = prepare_launch(call, *kernel, node.work);
  if (prepared == Outcome::kSuccess) {
    ++node.function->nodes;
    *handle = Handles<OpaqueNode>::make(std::move(node));
    Handles<OpaqueGraph>::at(graph).nodes.push_back(*handle);
  }
  return prepared;
}

Outcome cuGraphInstantiateWithFlags(GraphExecHandle* handle, GraphHandle graph,
                                    unsigned long long flags) {
  const Call call;
  require(flags == 0, "the double knows no flags of instantiation");
  const std::vector<OpaqueNode*>& nodes = Handles<OpaqueGraph>::at(graph).nodes;
  OpaqueGraphExec executable{graph};
  const auto placed = [&](OpaqueNode* node) { return executable.work.contains(node); };
  while (executable.order.size() < nodes.size()) {
    OpaqueNode* next = *std::find_if(nodes.rbegin(), nodes.rend(), [&](OpaqueNode* node) {
      return !placed(node) && std::ranges::all_of(node->after, placed);
    });
    executable.order.push_back(next);
    executable.work[next] = next->work;
    ++next->function->nodes;
  }
  *handle = Handles<OpaqueGraphExec>::make(std::move(executable));
  record_call("cuGraphInstantiate");
  return call.context().sticky;
}

Outcome cuGraphExecKernelNodeSetParams_v2(GraphExecHandle handle, NodeHandle node,
                                          const KernelNode* kernel) {
  const Call call;
  OpaqueGraphExec& executable = Handles<OpaqueGraphExec>::at(handle);
  require(
      Handles<OpaqueNode>::at(node).graph == executable.graph && node->function == kernel->function,
      "a node is named by the graph that was instantiated, and here keeps its function");
  record_call("cuGraphExecKernelNodeSetParams");
  return prepare_launch(call, *kernel, executable.work.at(node));
}

Outcome cuGraphExecDestroy(GraphExecHandle handle) {
  const Call call;
  for (const OpaqueNode* node : Handles<OpaqueGraphExec>::at(handle).order) {
    --node->function->nodes;
  }
  Handles<OpaqueGraphExec>::destroy(handle);
  return Outcome::kSuccess;
}

Outcome cuGraphLaunch(GraphExecHandle handle, StreamHandle stream) {
  const Call call;
  const OpaqueGraphExec& executable = Handles<OpaqueGraphExec>::at(handle);
  std::vector<std::function<Outcome()>> steps;
  Work all;
  for (OpaqueNode* node : executable.order) {
    const Work& work = executable.work.at(node);
    steps.push_back(work.run);
    all.touches.insert(all.touches.end(), work.touches.begin(), work.touches.end());
  }
  all.run = [steps] {
    Outcome outcome = Outcome::kSuccess;
    for (auto step = steps.begin(); step != steps.end() && outcome == Outcome::kSuccess; ++step) {
      outcome = (*step)();
    }
    return outcome;
  };
  record_call("cuGraphLaunch");
  return enqueue(call.stream(stream), std::move(all));
}

}  // namespace stoker::cuda
