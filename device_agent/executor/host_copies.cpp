#include "device_agent/executor/host_copies.h"

#include "device_agent/executor/fatal_errors.h"

namespace stoker::agent {
namespace {

/// Room in host memory for some of the device's tensors.
class HostTensors {
 public:
  /// The originals, with the shapes that they point to, must stay valid while this is used.
  explicit HostTensors(std::span<const dlpack::Tensor> originals) : originals_(originals) {
    for (dlpack::Tensor view : originals) {
      view.data = buffers_.emplace_back(dense_bytes(view)).data();
      view.device = {};
      views_.push_back(view);
    }
  }

  std::span<const dlpack::Tensor> views() const { return views_; }

  /// `direction` is the back end's `read_memory` or `write_memory`.
  template <class Direction>
  void copy(Direction direction, StokerDevice* device) {
    for (std::size_t i = 0; i < buffers_.size(); ++i) {
      if (!buffers_[i].empty()) {
        require(invoke(direction, device, reinterpret_cast<uint64_t>(originals_[i].data),
                       views_[i].data, buffers_[i].size()));
      }
    }
  }

 private:
  std::span<const dlpack::Tensor> originals_;
  std::vector<std::vector<std::byte>> buffers_;
  std::vector<dlpack::Tensor> views_;
};

class CopiedOutputs final : public ModelOutputs {
 public:
  CopiedOutputs(HostTensors inputs, std::unique_ptr<ModelOutputs> outputs,
                const ResourceTable& resources)
      : inputs_(std::move(inputs)), outputs_(std::move(outputs)), resources_(resources) {}

  std::vector<dlpack::Tensor> describe() const override { return outputs_->describe(); }

  void copy_to(std::span<const dlpack::Tensor> places) const override {
    HostTensors on_host(places);
    outputs_->copy_to(on_host.views());
    on_host.copy(resources_.backend().write_memory, resources_.device());
  }

 private:
  /// They are kept only because an output may alias one.
  const HostTensors inputs_;
  const std::unique_ptr<ModelOutputs> outputs_;
  const ResourceTable& resources_;
};

class CopyingRunner final : public ModelRunner {
 public:
  CopyingRunner(std::unique_ptr<ModelRunner> runner, const ResourceTable& resources)
      : runner_(std::move(runner)), resources_(resources) {}

  std::unique_ptr<ModelOutputs> run(std::span<const dlpack::Tensor> inputs) override {
    HostTensors on_host(inputs);
    on_host.copy(resources_.backend().read_memory, resources_.device());
    auto outputs = runner_->run(on_host.views());
    return std::make_unique<CopiedOutputs>(std::move(on_host), std::move(outputs), resources_);
  }

 private:
  const std::unique_ptr<ModelRunner> runner_;
  const ResourceTable& resources_;
};

}  // namespace

std::unique_ptr<ModelRunner> with_host_copies(std::unique_ptr<ModelRunner> runner,
                                              const ResourceTable& resources) {
  return std::make_unique<CopyingRunner>(std::move(runner), resources);
}

}  // namespace stoker::agent
