// The plug-in that runs AOTInductor's models with libtorch. torch_runtime.h describes its
// interface.
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <sys/mman.h>
#include <torch/csrc/inductor/aoti_runner/model_container_runner.h>
#include <torch/headeronly/version.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <stdexcept>
#include <system_error>

#include "device_agent/executor/torch_runtime.h"

namespace stoker::agent::libtorch {
namespace {

using dlpack::TypeCode;

struct Type {
  at::ScalarType torch;
  dlpack::DataType ours;
};

// ATen has this mapping too, but behind a header that takes a minute to compile.
constexpr auto kTypes =
    std::to_array<Type>({{at::kBool, {TypeCode::kBool, 8, 1}},
                         {at::kByte, {TypeCode::kUInt, 8, 1}},
                         {at::kUInt16, {TypeCode::kUInt, 16, 1}},
                         {at::kUInt32, {TypeCode::kUInt, 32, 1}},
                         {at::kUInt64, {TypeCode::kUInt, 64, 1}},
                         {at::kChar, {TypeCode::kInt, 8, 1}},
                         {at::kShort, {TypeCode::kInt, 16, 1}},
                         {at::kInt, {TypeCode::kInt, 32, 1}},
                         {at::kLong, {TypeCode::kInt, 64, 1}},
                         {at::kHalf, {TypeCode::kFloat, 16, 1}},
                         {at::kFloat, {TypeCode::kFloat, 32, 1}},
                         {at::kDouble, {TypeCode::kFloat, 64, 1}},
                         {at::kBFloat16, {TypeCode::kBfloat, 16, 1}},
                         {at::kComplexHalf, {TypeCode::kComplex, 32, 1}},
                         {at::kComplexFloat, {TypeCode::kComplex, 64, 1}},
                         {at::kComplexDouble, {TypeCode::kComplex, 128, 1}},
                         {at::kFloat8_e4m3fn, {TypeCode::kFloat8E4M3Fn, 8, 1}},
                         {at::kFloat8_e4m3fnuz, {TypeCode::kFloat8E4M3Fnuz, 8, 1}},
                         {at::kFloat8_e5m2, {TypeCode::kFloat8E5M2, 8, 1}},
                         {at::kFloat8_e5m2fnuz, {TypeCode::kFloat8E5M2Fnuz, 8, 1}},
                         {at::kFloat8_e8m0fnu, {TypeCode::kFloat8E8M0Fnu, 8, 1}}});

template <class Value>
const Type& find_type(Value Type::* side, Value value) {
  const auto* const found = std::ranges::find(kTypes, value, side);
  if (found == kTypes.end()) {
    throw std::invalid_argument("it has a tensor of a data type that Stoker cannot pass");
  }
  return *found;
}

c10::Device device_of(dlpack::Device device) {
  return device.device_type == dlpack::DeviceType::kCuda
             ? c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(device.device_id))
             : c10::Device(c10::kCPU);
}

/// Wraps the view's memory as a tensor, without copying or owning it.
at::Tensor borrow(const dlpack::Tensor& view) {
  const auto ndim = static_cast<std::size_t>(view.ndim);
  const c10::Device device = device_of(view.device);
  return at::for_blob(view.data, {view.shape, ndim})
      .strides(at::IntArrayRef(view.strides, ndim))
      .options(at::dtype(find_type(&Type::ours, view.dtype).torch).device(device))
      .target_device(device)
      .make_tensor();
}

/// Waits for the work queued on the device's current stream.
void finish(c10::Device device) {
  if (!device.is_cpu()) {
    const c10::impl::VirtualGuardImpl guard(device.type());
    guard.synchronizeStream(guard.getStream(device));
  }
}

/// Makes a weight on the CPU writable. Its mapping is private, so the kernel copies just the pages
/// that the model writes to, and other clients see no change.
void allow_writes(const at::Tensor& tensor) {
  const auto start = reinterpret_cast<uintptr_t>(tensor.storage().data());
  const uintptr_t lead = start % static_cast<uintptr_t>(::getpagesize());
  if (tensor.numel() != 0 &&
      ::mprotect(reinterpret_cast<void*>(start - lead), lead + tensor.storage().nbytes(),
                 PROT_READ | PROT_WRITE) != 0) {
    throw std::system_error(errno, std::generic_category(),
                            "no room for its buffers within agent.executor_memory");
  }
}

at::Tensor constant_of(const Weight& weight) {
  at::Tensor tensor = borrow(weight.view);
  if (tensor.is_cpu()) {
    if (weight.is_state) {
      allow_writes(tensor);
    }
    return tensor;
  }
  return weight.on_host ? tensor.cpu() : weight.is_state ? tensor.clone() : tensor;
}

/// A model's library catches every exception, prints it on `std::cerr`, and returns only a status.
/// This stands behind that stream, and keeps a copy of what each thread prints.
class PrintedErrors final : public std::streambuf {
 public:
  /// Returns the result of `call`. If that throws after printing a cause, this throws the cause.
  template <class Call>
  static auto explain(Call call) {
    // It is never destroyed, since the stream outlives everything.
    [[maybe_unused]] static const auto* const installed = new PrintedErrors;
    printed().clear();
    try {
      return call();
    } catch (const std::exception&) {
      // An operator that failed prints its own error before the model prints a vaguer one.
      for (const std::string_view mark : {"Exception in aoti_torch: ", "Error: "}) {
        if (const std::size_t at = printed().find(mark); at != std::string::npos) {
          throw std::runtime_error(printed().substr(at + mark.size()));
        }
      }
      throw;
    }
  }

 protected:
  std::streamsize xsputn(const char* text, std::streamsize count) override {
    if (printed().size() < kMostKept) {
      printed().append(text, count);
    }
    return original_->sputn(text, count);
  }

  int_type overflow(int_type character) override {
    const char byte = traits_type::to_char_type(character);
    return character == traits_type::eof() || xsputn(&byte, 1) == 1 ? 0 : traits_type::eof();
  }

 private:
  static constexpr std::size_t kMostKept = 64 << 10;

  PrintedErrors() : original_(std::cerr.rdbuf()) { std::cerr.rdbuf(this); }

  static std::string& printed() {
    thread_local std::string text;
    return text;
  }

  std::streambuf* const original_;
};

class TorchOutputs final : public ModelOutputs {
 public:
  TorchOutputs(std::vector<at::Tensor> tensors, c10::Device device)
      : tensors_(std::move(tensors)), device_(device) {}

  std::vector<dlpack::Tensor> describe() const override {
    static constexpr int64_t kNone = 0;
    std::vector<dlpack::Tensor> views;
    views.reserve(tensors_.size());
    for (const at::Tensor& tensor : tensors_) {
      views.push_back(
          tensor.defined()
              ? dlpack::Tensor{.ndim = static_cast<int32_t>(tensor.dim()),
                               .dtype = find_type(&Type::torch, tensor.scalar_type()).ours,
                               .shape = tensor.sizes().data()}
              : dlpack::Tensor{
                    .ndim = 1, .dtype = {TypeCode::kOpaqueHandle, 64, 1}, .shape = &kNone});
    }
    return views;
  }

  void copy_to(std::span<const dlpack::Tensor> places) const override {
    for (std::size_t i = 0; i < places.size(); ++i) {
      if (tensors_.at(i).defined()) {
        borrow(places[i]).copy_(tensors_[i]);
      }
    }
    finish(device_);
  }

 private:
  const std::vector<at::Tensor> tensors_;
  const c10::Device device_;
};

class TorchRunner final : public ModelRunner {
 public:
  TorchRunner(const std::string& library, c10::Device device, std::span<const Weight> weights,
              uint32_t frames)
      : device_(device) {
    const auto create = torch::inductor::getAOTIModelRunnerRegistry().at(
        c10::DeviceTypeName(device.type(), /*lower_case=*/true));
    runner_ = create(library, frames, device.str(), library.substr(0, library.rfind('/')), false);
    for (const Weight& weight : weights) {
      constants_[weight.name] = constant_of(weight);
    }
    if (!constants_.empty()) {
      runner_->update_constant_buffer(constants_, /*use_inactive=*/false,
                                      /*validate_full_updates=*/true, /*user_managed=*/true);
    }
  }

  std::unique_ptr<ModelOutputs> run(std::span<const dlpack::Tensor> inputs) override {
    const c10::InferenceMode no_gradients;
    std::vector<at::Tensor> tensors(inputs.size());
    std::ranges::transform(inputs, tensors.begin(), borrow);
    auto outputs = std::make_unique<TorchOutputs>(
        PrintedErrors::explain([&] { return runner_->boxed_run(std::move(tensors)); }), device_);
    finish(device_);
    return outputs;
  }

 private:
  const c10::Device device_;
  /// This is declared before the runner so that it outlives the runner, which points into it.
  std::unordered_map<std::string, at::Tensor> constants_;
  std::unique_ptr<torch::inductor::AOTIModelContainerRunner> runner_;
};

std::unique_ptr<ModelRunner> load(const std::string& library, dlpack::Device device,
                                  std::span<const Weight> weights, uint32_t frames) {
  return std::make_unique<TorchRunner>(library, device_of(device), weights, frames);
}

}  // namespace
}  // namespace stoker::agent::libtorch

const stoker::agent::libtorch::Runtime* stoker_torch() {
  using namespace stoker::agent::libtorch;
  static constexpr Runtime kRuntime{TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR, load};
  return &kRuntime;
}
