#include "device_agent/executor/model_table.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <functional>

#include "common/process/subprocess.h"
#include "device_agent/executor/fatal_errors.h"
#include "device_agent/executor/host_copies.h"
#include "device_agent/executor/model_heap.h"
#include "device_agent/executor/onnx_loader.h"
#include "device_agent/executor/torch_loader.h"

namespace stoker::agent {
namespace {

Status check_version(std::string_view built, const libtorch::Runtime& runtime) {
  const std::string ours = fmt::format("{}.{}", runtime.major, runtime.minor);
  if (!built.empty() && !built.starts_with(ours + ".")) {
    return fail(Code::kUnsupported,
                "it was built with torch {}, and the agent has torch {}; build it again with "
                "`stoker model build`",
                built, ours);
  }
  return {};
}

Status describe(const ModelOutputs& outputs, std::vector<PlacedTensor>& tensors) {
  tensors.clear();
  for (const dlpack::Tensor& view : outputs.describe()) {
    PlacedTensor& placed = tensors.emplace_back(
        PlacedTensor{.dtype = view.dtype, .ndim = static_cast<uint32_t>(view.ndim)});
    if (placed.ndim > kMaxModelDimensions) {
      return fail(Code::kUnsupported, "an output has {} dimensions, and the limit is {}",
                  placed.ndim, kMaxModelDimensions);
    }
    std::copy_n(view.shape, placed.ndim, placed.shape.begin());
  }
  return {};
}

}  // namespace

void ModelTable::add(uint64_t id, Path folder) {
  const std::scoped_lock lock(mutex_);
  models_[id].folder = std::move(folder);
  added_.notify_all();
}

void ModelTable::drop(uint64_t id) {
  std::unique_lock lock(mutex_);
  // Unloading may be slow, so the model is destroyed after the lock is released.
  const auto dropped = models_.extract(id);
  lock.unlock();
}

Status ModelTable::perform(const QueuedCommand& command, Pending& pending) {
  const auto copy = [this](auto direction, uint64_t address, auto* host, uint64_t bytes) {
    return bytes != 0 ? invoke(direction, resources_.device(), address, host, bytes) : Status();
  };
  const StokerBackend& backend = resources_.backend();
  const QueuedArgument& frame = command.arguments[0];
  const uint64_t start = resources_.segment(frame.segment).address + frame.value;
  const uint64_t list = start + sizeof(FrameHeader);
  const uint64_t room = (frame.extent - sizeof(FrameHeader)) / sizeof(PlacedTensor);

  FrameHeader header;
  STOKER_TRY(copy(backend.read_memory, start, &header.count, sizeof header.count));
  std::vector<PlacedTensor> tensors(std::min<uint64_t>(header.count, room));
  STOKER_TRY(copy(backend.read_memory, list, tensors.data(), std::span(tensors).size_bytes()));
  Status outcome;
  try {
    outcome = run_step(command, tensors, pending);
  } catch (const std::exception& problem) {
    outcome = fail(Code::kInvalidArgument, "{}", without_stack_trace(problem.what()));
  }
  if (!outcome) {
    header.code = static_cast<uint32_t>(outcome.error().code);
    outcome.error().message.copy(header.error.data(), header.error.size() - 1);
  } else {
    tensors.resize(std::min<uint64_t>(tensors.size(), room));
    header.count = static_cast<uint32_t>(tensors.size());
    STOKER_TRY(copy(backend.write_memory, list, tensors.data(), std::span(tensors).size_bytes()));
  }
  return copy(backend.write_memory, start, &header, sizeof header);
}

bool ModelTable::release_heap() {
  const std::unique_lock alone(running_, std::try_to_lock);
  if (alone) {
    release_freed_heap();
  }
  return alone.owns_lock();
}

Status ModelTable::run_step(const QueuedCommand& command, std::vector<PlacedTensor>& tensors,
                            Pending& pending) {
  const std::shared_lock running(running_);
  const Pending last_run = std::move(pending);
  STOKER_ASSIGN(ModelRunner* const runner,
                runner_of(command.kernel, static_cast<ModelEngine>(command.position)));
  const auto step = static_cast<ModelStep>(command.target);
  if (step == ModelStep::kLoad) {
    return {};
  }
  std::vector<dlpack::Tensor> views(tensors.size());
  std::ranges::transform(tensors, views.begin(), std::bind_front(&ModelTable::view_of, this));
  if (step == ModelStep::kRun) {
    pending = runner->run(views);
    return describe(*pending, tensors);
  }
  if (!last_run) {
    return fail(Code::kKernelFault, "its outputs were lost when another launch crashed");
  }
  last_run->copy_to(views);
  return {};
}

Result<ModelRunner*> ModelTable::runner_of(uint64_t id, ModelEngine engine) {
  std::unique_lock lock(mutex_);
  added_.wait(lock, [&] { return models_.contains(id); });
  Model& model = models_.at(id);
  lock.unlock();
  const std::scoped_lock loading(model.loading);
  if (!model.runner) {
    STOKER_ASSIGN(model.runner, engine == ModelEngine::kTorch
                                    ? load_package(model.folder)
                                    : load_onnx_model(model.folder, engine));
  }
  return model.runner.get();
}

Result<std::unique_ptr<ModelRunner>> ModelTable::load_package(const Path& folder) {
  STOKER_ASSIGN(const libtorch::Runtime* runtime,
                load_torch(runtimes_.libtorch, device_.device_type == dlpack::DeviceType::kCuda));
  STOKER_ASSIGN(std::string list,
                read_file(local_file_system(), folder / kModelWeightList, gibibytes(1)));
  WeightListHeader header;
  list.resize(std::max(list.size(), sizeof header));
  std::memcpy(header.torch_version.data(), list.data(), header.torch_version.size() - 1);
  STOKER_TRY(check_version(header.torch_version.data(), *runtime));

  std::vector<PlacedWeight> placed((list.size() - sizeof header) / sizeof(PlacedWeight));
  std::ranges::copy_n(bytes_of(list).subspan(sizeof header).begin(),
                      std::ssize(placed) * std::ptrdiff_t{sizeof(PlacedWeight)},
                      std::as_writable_bytes(std::span(placed)).begin());
  std::vector<libtorch::Weight> weights;
  for (PlacedWeight& weight : placed) {
    weight.name.back() = '\0';
    weights.push_back(
        {weight.name.data(), view_of(weight.tensor), weight.on_host != 0, weight.is_state != 0});
  }
  keep_freed_heap();
  return runtime->load(folder / kModelLibrary, device_, weights, kModelFrames);
}

Result<std::unique_ptr<ModelRunner>> ModelTable::load_onnx_model(const Path& folder,
                                                                 ModelEngine engine) {
  OnnxRequest request{
      .library = runtimes_.onnxruntime,
      .model = folder / kOnnxModel,
      .gpu = engine == ModelEngine::kOnnxOnCuda ? std::optional(device_.device_id) : std::nullopt};
  const std::string threads = environment_variable("OMP_NUM_THREADS").value_or("");
  std::from_chars(threads.data(), threads.data() + threads.size(), request.threads);
  STOKER_ASSIGN(auto runner, load_onnx(request));
  if (&resources_.backend() == cpu_backend()) {
    return runner;
  }
  return with_host_copies(std::move(runner), resources_);
}

dlpack::Tensor ModelTable::view_of(const PlacedTensor& placed) {
  const uint64_t address =
      placed.segment != 0 ? resources_.segment(placed.segment).address + placed.offset : 0;
  return {.data = reinterpret_cast<void*>(address),
          .device = device_,
          .ndim = static_cast<int32_t>(std::min(placed.ndim, kMaxModelDimensions)),
          .dtype = placed.dtype,
          .shape = placed.shape.data(),
          .strides = placed.strides.data()};
}

}  // namespace stoker::agent
