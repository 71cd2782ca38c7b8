// One call of a loaded model. `run_model` checks the inputs, puts them in the agent's memory, runs
// the model, allocates the outputs, and has the executor fill them.
#include <algorithm>
#include <cstring>

#include "common/text.h"
#include "services/client/model/loaded_model.h"
#include "services/contracts/device/model_frame.h"

namespace stoker {
namespace {

using agent::FrameHeader;
using agent::ModelStep;
using agent::PlacedTensor;
using agent::Submitter;

constexpr auto kByte = dlpack::data_type_of<uint8_t>();
/// The most memory for copies of inputs that a call leaves for the next.
constexpr Bytes kMostKeptInputs = mebibytes(2);

dlpack::Tensor as_view(const std::byte* data, const int64_t& bytes, dlpack::Device device = {}) {
  return {.data = const_cast<std::byte*>(data),
          .device = device,
          .ndim = 1,
          .dtype = kByte,
          .shape = &bytes};
}

/// The stream and the buffers that one call uses. They are given back when it is destroyed.
class Call {
 public:
  static Result<std::unique_ptr<Call>> begin(Model::Impl& model) {
    STOKER_ASSIGN(const uint32_t stream,
                  model.device->submitter->borrow_stream(agent::kModelFrames));
    auto call = std::make_unique<Call>(model, stream);
    if (const std::scoped_lock lock(model.mutex); !model.spare_buffers.empty()) {
      call->buffers_ = std::move(model.spare_buffers.back());
      model.spare_buffers.pop_back();
      return call;
    }
    const std::size_t tensors =
        std::max<std::size_t>(model.description.inputs.size(), model.description.outputs);
    const auto bytes = static_cast<int64_t>(sizeof(FrameHeader) + tensors * sizeof(PlacedTensor));
    STOKER_ASSIGN(Tensor frame, Device(model.device).empty(kByte, {bytes}, "a model's frame"));
    call->buffers_ = {std::move(frame)};
    return call;
  }

  Call(Model::Impl& model, uint32_t stream) : model_(model), stream_(model.device, stream) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() {
    // After an interrupt or a fault the executor may still use the buffers, so they are not reused.
    if (buffers_ && !in_flight_) {
      const std::scoped_lock lock(model_.mutex);
      model_.spare_buffers.push_back(*std::move(buffers_));
    }
  }

  /// Copies the bytes of the input at `position` to the device.
  Result<Tensor> copy_input(std::size_t position, const dlpack::Tensor& bytes) {
    std::map<std::size_t, Tensor>& kept = buffers_->inputs;
    const auto size = static_cast<uint64_t>(bytes.shape[0]);
    if (const auto old = kept.find(position);
        old != kept.end() && old->second.size_bytes() == size) {
      STOKER_ASSIGN(const auto from, agent::StridedView::of(bytes, 0));
      STOKER_TRY(model_.device->memory->port().write(from, old->second.impl()->data()));
      return old->second;
    }
    kept.erase(position);
    STOKER_ASSIGN(Tensor copy, Device(model_.device).tensor(bytes, 0, "a model's input"));
    uint64_t total = size;
    for (const auto& [_, other] : kept) {
      total += other.size_bytes();
    }
    if (total <= kMostKeptInputs.count) {
      kept.emplace(position, copy);
    }
    return copy;
  }

  /// Adds a tensor to the next step's frame, and keeps it alive until the call has ended on the
  /// device.
  void add(const Tensor& memory, dlpack::DataType dtype, std::span<const int64_t> shape,
           const model::Strides& strides) {
    const Tensor::Impl& tensor = *memory.impl();
    PlacedTensor& placed = tensors_.emplace_back(
        PlacedTensor{tensor.buffer->segment, tensor.buffer->offset + tensor.offset, dtype,
                     static_cast<uint32_t>(shape.size())});
    std::ranges::copy(shape, placed.shape.begin());
    std::ranges::copy(strides, placed.strides.begin());
    keep_alive_.push_back(tensor.buffer);
  }

  /// Runs one step on the tensors added since the last, waits for it, and returns the tensors in
  /// the executor's answer.
  Result<std::vector<PlacedTensor>> run_step(ModelStep step) {
    Device::Impl& device = *model_.device;
    const Tensor::Impl& frame = *buffers_->frame.impl();
    std::vector<std::byte> image(frame.layout.bytes);
    FrameHeader header{.count = static_cast<uint32_t>(tensors_.size())};
    std::memcpy(image.data(), &header, sizeof header);
    std::ranges::copy(std::as_bytes(std::span(tensors_)), image.begin() + sizeof header);
    tensors_.clear();
    STOKER_ASSIGN(const auto view,
                  agent::StridedView::of(as_view(image.data(), std::ssize(image)), 0));
    STOKER_TRY(device.memory->port().write(view, frame.data()));

    if (step == ModelStep::kRun) {
      // After a fault the new executor must load the model again. A command of its own keeps that
      // time out of the call's timeout.
      STOKER_TRY(submit(ModelStep::kLoad));
    }
    STOKER_ASSIGN(const auto end, submit(step));
    STOKER_TRY(device.submitter->reach(end, Submitter::Wait::kAsleep));
    in_flight_ = false;

    STOKER_TRY(device.memory->port().read(frame.data(), image));
    std::memcpy(&header, image.data(), sizeof header);
    header.error.back() = '\0';
    if (header.error[0] != '\0') {
      const auto code = static_cast<Code>(header.code);
      const bool passed_on = code == Code::kInvalidArgument || code == Code::kUnsupported ||
                             code == Code::kUnavailable || code == Code::kCorrupt;
      return Error{passed_on ? code : Code::kKernelFault, printable(trim(header.error.data()))};
    }
    std::vector<PlacedTensor> answer(
        std::min<std::size_t>(header.count, (image.size() - sizeof header) / sizeof(PlacedTensor)));
    const auto bytes = std::as_writable_bytes(std::span(answer));
    std::copy_n(image.begin() + sizeof header, bytes.size(), bytes.begin());
    return answer;
  }

 private:
  Result<Submitter::Position> submit(ModelStep step) {
    const Tensor::Impl& frame = *buffers_->frame.impl();
    agent::QueuedCommand command{.operation = agent::Operation::kModel};
    command.target = static_cast<uint32_t>(step);
    command.position = static_cast<uint64_t>(model_.engine);
    command.kernel = *model_.handle;
    command.timeout_ms =
        step == ModelStep::kRun ? model_.timeout_ms : model_.device->launch_timeout_ms;
    command.argument_count = 1;
    command.arguments[0] = {frame.buffer->offset, frame.buffer->segment, frame.layout.bytes,
                            frame.buffer->handle};
    agent::KeepAlive keep_alive = keep_alive_;
    keep_alive.insert(keep_alive.end(), {frame.buffer, model_.handle});
    in_flight_ = true;
    return model_.device->submitter->submit(stream_.index, command, std::move(keep_alive));
  }

  Model::Impl& model_;
  const Stream::Impl stream_;
  std::optional<CallBuffers> buffers_;
  std::vector<PlacedTensor> tensors_;
  agent::KeepAlive keep_alive_;
  bool in_flight_ = false;
};

Status check_place(const Device::Impl& device, const model::Input& input,
                   const agent::StridedView& view) {
  const bool takes_host = device.info.remote || device.info.target == "cpu";
  if (view.device() == device.memory->port().device() || (takes_host && view.on_host())) {
    return {};
  }
  const dlpack::Device given = view.device();
  const std::string place =
      view.on_host() ? "the CPU"
      : given.device_type == dlpack::DeviceType::kCuda
          ? fmt::format("cuda:{}", given.device_id)
          : fmt::format("a device of DLPack type {}", static_cast<int>(given.device_type));
  return fail(Code::kInvalidArgument, "input {} is on {}, and the model is on {}; move it there",
              input.name, place, device.info.name);
}

/// Refuses an input that is written to and overlaps another. Export assumes that inputs do not
/// alias, so the result could differ from the module's.
Status check_apart(std::span<const model::Input> inputs,
                   std::span<const agent::StridedView> views) {
  for (std::size_t i = 0; i < views.size(); ++i) {
    for (std::size_t j = 0; inputs[i].is_written == true && j < views.size(); ++j) {
      const auto written = views[i].span();
      const auto other = views[j].span();
      if (i != j && std::max(written.data(), other.data()) <
                        std::min(std::to_address(written.end()), std::to_address(other.end()))) {
        return fail(Code::kInvalidArgument,
                    "it writes to input {}, which shares memory with input {}; clone one",
                    inputs[i].name, inputs[j].name);
      }
    }
  }
  return {};
}

/// The bytes that an input spans, in the agent's memory: either the caller's own tensor, or a copy.
struct PlacedInput {
  Tensor memory;
  bool is_copy = false;
};

Result<PlacedInput> on_device(const Model::Impl& model, Call& call, std::size_t position,
                              const agent::StridedView& view) {
  const std::shared_ptr<Device::Impl>& owner = model.device;
  const model::Input& input = model.description.inputs[position];
  const Device device(owner);
  const auto bytes = std::ssize(view.span());
  const dlpack::Tensor span = as_view(view.span().data(), bytes, view.device());
  std::optional<Tensor> found = device.find(span);
  if (!found) {
    if (input.is_written == true && !view.on_host()) {
      return fail(Code::kInvalidArgument,
                  "it writes to input {}, so that must be one of the device's own tensors",
                  input.name);
    }
    STOKER_ASSIGN(Tensor copy, call.copy_input(position, span));
    return PlacedInput{std::move(copy), true};
  }
  STOKER_TRY(owner->drain(Submitter::Wait::kYes));
  STOKER_TRY(owner->memory->port().wait_for_borrowers());
  return PlacedInput{*std::move(found), false};
}

/// Copies back what the model wrote to the copy of an input. If the package does not say whether
/// the model writes to that input, the caller's memory may be read-only. The copy is then compared
/// with the original instead, and a change is an error.
Status return_writes(Device::Impl& device, const model::Input& input,
                     const agent::StridedView& view, const Tensor& copy) {
  if (input.is_written == false || view.span().empty()) {
    return {};
  }
  agent::MemoryPort& port = device.memory->port();
  std::vector<std::byte> after(view.span().size());
  STOKER_TRY(port.read(copy.impl()->data(), after));
  if (input.is_written == true) {
    std::ranges::copy(after, const_cast<std::byte*>(view.span().data()));
    return {};
  }
  std::vector<std::byte> fetched(view.on_host() ? 0 : after.size());
  STOKER_TRY(view.on_host() ? Status() : port.read(view.span().data(), fetched));
  if (std::memcmp(after.data(), view.on_host() ? view.span().data() : fetched.data(),
                  after.size()) != 0) {
    return fail(Code::kInvalidArgument,
                "it wrote to a copy of input {}; pass one of the device's own tensors, or build it "
                "with `stoker model build`",
                input.name);
  }
  return {};
}

Result<std::vector<Tensor>> run_model(Model::Impl& model, std::span<const dlpack::Tensor> inputs) {
  STOKER_TRY(model.device->session->check());
  std::vector<agent::StridedView> views;
  for (const dlpack::Tensor& input : inputs) {
    STOKER_ASSIGN(views.emplace_back(), agent::StridedView::of(input, 0));
  }
  STOKER_ASSIGN(const auto strides, model::check_inputs(model.description.inputs, inputs));
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    STOKER_TRY(check_place(*model.device, model.description.inputs[i], views[i]));
  }
  for (const model::Condition& condition : model.description.conditions) {
    STOKER_TRY(condition.check(inputs));
  }
  STOKER_TRY(check_apart(model.description.inputs, views));

  STOKER_ASSIGN(const auto call, Call::begin(model));
  std::vector<PlacedInput> placed;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    STOKER_ASSIGN(PlacedInput input, on_device(model, *call, i, views[i]));
    call->add(input.memory, inputs[i].dtype, views[i].layout().shape, strides[i]);
    placed.push_back(std::move(input));
  }
  STOKER_ASSIGN(const auto results, call->run_step(ModelStep::kRun));
  std::vector<Tensor> outputs;
  for (const PlacedTensor& result : results) {
    const auto shape =
        std::span(result.shape).first(std::min(result.ndim, agent::kMaxModelDimensions));
    STOKER_ASSIGN(
        Tensor output,
        Device(model.device).empty(result.dtype, {shape.begin(), shape.end()}, "a model's output"));
    call->add(output, result.dtype, shape, model::dense_strides(shape));
    outputs.push_back(std::move(output));
  }
  STOKER_TRY(call->run_step(ModelStep::kCollect));
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (placed[i].is_copy) {
      STOKER_TRY(
          return_writes(*model.device, model.description.inputs[i], views[i], placed[i].memory));
    }
  }
  return outputs;
}

}  // namespace

Status Model::Impl::prepare() {
  STOKER_ASSIGN(const auto call, Call::begin(*this));
  STOKER_TRY(call->run_step(ModelStep::kLoad));
  return {};
}

std::string_view Model::provider() const {
  return impl_->engine == agent::ModelEngine::kOnnxOnCpu    ? "CPUExecutionProvider"
         : impl_->engine == agent::ModelEngine::kOnnxOnCuda ? "CUDAExecutionProvider"
                                                            : "";
}

const std::map<std::string, std::string>& Model::passed_over() const { return impl_->passed_over; }

Result<std::vector<Tensor>> Model::run(std::span<const dlpack::Tensor> inputs) const {
  Result<std::vector<Tensor>> outputs = run_model(*impl_, inputs);
  if (!outputs) {
    return within("cannot run " + impl_->name, outputs.error());
  }
  return outputs;
}

}  // namespace stoker
