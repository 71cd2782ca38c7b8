#include <algorithm>

#include "common/random.h"
#include "services/client/device/checked_launch.h"
#include "services/contracts/device/arena_plan.h"

namespace stoker {

struct Graph::Impl {
  struct Node {
    Kernel kernel;
    std::vector<Argument> arguments;
    LaunchOptions options;
    agent::CheckedLaunch checked;
  };

  struct Scratch {
    /// Until the graph is instantiated this has no memory, but launches can be checked against its
    /// type and shape.
    Tensor tensor;
    std::optional<agent::Lifetime> lifetime;
  };

  std::shared_ptr<Device::Impl> device;
  uint64_t id = random_u64();
  std::vector<Node> nodes{};
  std::vector<Scratch> temporaries{};
  std::optional<Tensor> arena{};
  std::optional<agent::Submitter::Position> last_launch{};

  Result<agent::CheckedLaunch> check(const Kernel& kernel, std::vector<Argument> arguments,
                                     const LaunchOptions& options) const {
    for (Argument& argument : arguments) {
      const auto* temporary = std::get_if<Temporary>(&argument.value);
      if (temporary != nullptr && temporary->graph == id && temporary->index < temporaries.size()) {
        argument = temporaries[temporary->index].tensor;
      }
    }
    return agent::check_launch(*kernel.impl(), arguments, options);
  }

  Status check_open() const {
    return arena ? fail(Code::kInvalidArgument,
                        "the graph has been instantiated, and only its arguments can change")
                 : Status();
  }
};

Graph Device::graph() const { return Graph(std::make_shared<Graph::Impl>(Graph::Impl{impl_})); }

Result<Temporary> Graph::temporary(dlpack::DataType dtype, std::vector<int64_t> shape) {
  STOKER_TRY(impl_->check_open());
  STOKER_ASSIGN(agent::Layout layout, agent::Layout::of(dtype, std::move(shape)));
  const Tensor unplaced(std::make_shared<const Tensor::Impl>(
      Tensor::Impl{impl_->device, std::make_shared<agent::Buffer>(), 0, std::move(layout)}));
  impl_->temporaries.push_back({unplaced, std::nullopt});
  return Temporary{impl_->id, impl_->temporaries.size() - 1};
}

Result<std::size_t> Graph::add(const Kernel& kernel, std::vector<Argument> arguments,
                               const LaunchOptions& options) {
  STOKER_TRY(impl_->check_open());
  if (kernel.impl()->device != impl_->device) {
    return agent::wrong_device_error("kernel " + kernel.name());
  }
  if (options.stream) {
    return fail(Code::kInvalidArgument, "a graph's stream is chosen when the graph is launched");
  }
  STOKER_ASSIGN(auto checked, impl_->check(kernel, arguments, options));
  const std::size_t node = impl_->nodes.size();
  for (const Argument& argument : arguments) {
    if (const auto* temporary = std::get_if<Temporary>(&argument.value)) {
      auto& [tensor, lifetime] = impl_->temporaries[temporary->index];
      lifetime = {tensor.size_bytes(), lifetime ? lifetime->first : node, node};
    }
  }
  impl_->nodes.push_back({kernel, std::move(arguments), options, std::move(checked)});
  return node;
}

Result<uint64_t> Graph::instantiate() {
  if (const std::optional<Tensor>& arena = impl_->arena) {
    return arena->size_bytes();
  }
  std::vector<agent::Lifetime> lifetimes;
  lifetimes.reserve(impl_->temporaries.size());
  for (const Impl::Scratch& scratch : impl_->temporaries) {
    lifetimes.push_back(scratch.lifetime.value_or(agent::Lifetime{}));
  }
  const agent::ArenaPlan plan = agent::plan_arena(lifetimes);
  STOKER_ASSIGN(auto layout, agent::Layout::of({}, {static_cast<int64_t>(plan.bytes)}));
  STOKER_ASSIGN(const Tensor arena,
                agent::allocate_tensor(impl_->device, std::move(layout), "graph temporaries"));
  for (std::size_t i = 0; i < lifetimes.size(); ++i) {
    if (auto& [tensor, lifetime] = impl_->temporaries[i]; lifetime) {
      STOKER_ASSIGN(tensor,
                    arena.view(tensor.dtype(), tensor.impl()->layout.shape, plan.offsets[i]));
    }
  }
  for (Impl::Node& node : impl_->nodes) {
    STOKER_ASSIGN(node.checked, impl_->check(node.kernel, node.arguments, node.options));
  }
  impl_->arena = arena;
  return plan.bytes;
}

Status Graph::set_argument(std::size_t node, std::size_t index, Argument value) {
  if (node >= impl_->nodes.size() || index >= impl_->nodes[node].arguments.size()) {
    return fail(Code::kInvalidArgument, "the graph has no node {} with an argument {}", node,
                index);
  }
  if (std::holds_alternative<Temporary>(value.value)) {
    return fail(Code::kInvalidArgument, "a temporary can be given only when its node is added");
  }
  Impl::Node& changed = impl_->nodes[node];
  std::vector<Argument> arguments = changed.arguments;
  arguments[index] = std::move(value);
  STOKER_ASSIGN(changed.checked, impl_->check(changed.kernel, arguments, changed.options));
  changed.arguments = std::move(arguments);
  return {};
}

Status Graph::launch(const std::optional<Stream>& stream) {
  STOKER_ASSIGN(const uint32_t index, agent::stream_index(*impl_->device, stream));
  STOKER_TRY(instantiate());
  agent::Submitter& submitter = *impl_->device->submitter;
  if (const auto last = impl_->last_launch; last && last->stream != index) {
    STOKER_TRY(submitter.order_after(index, *last));
  }
  STOKER_TRY(impl_->device->memory->port().wait_for_borrowers());
  // On a GPU, many nodes go to the driver as one launch. They then share one timeout, so that is
  // done only if no node has its own.
  const bool together = impl_->device->info.max_block_threads != 0 &&
                        std::ranges::none_of(impl_->nodes, [](auto& node) {
                          return node.options.timeout.has_value();
                        });
  for (std::size_t i = 0; i < impl_->nodes.size(); ++i) {
    auto& [command, keep_alive] = impl_->nodes[i].checked;
    if (together && i % agent::kMaxGraphNodes == 0) {
      command.target = std::min<std::size_t>(impl_->nodes.size() - i, agent::kMaxGraphNodes);
      command.position = impl_->id + i;
    }
    STOKER_ASSIGN(impl_->last_launch, submitter.submit(index, command, keep_alive));
  }
  return {};
}

}  // namespace stoker
