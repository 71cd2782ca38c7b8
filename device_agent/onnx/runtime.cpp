// The plug-in that runs ONNX models with ONNX Runtime. onnx_runtime.h describes its interface.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <stdexcept>

#include "device_agent/executor/onnx_runtime.h"
#include "device_agent/onnx/c_api.h"
#include "services/contracts/device/onnx_types.h"

namespace stoker::agent::ort {
namespace {

struct CallFailed : std::runtime_error {
  CallFailed(Code kind, const std::string& message) : std::runtime_error(message), code(kind) {}

  Code code;
};

template <class Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

/// ONNX Runtime's library, which stays loaded, with the one environment that it allows a process.
class Library {
 public:
  explicit Library(const std::string& path) {
    void* const library = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* const entry = library != nullptr ? ::dlsym(library, "OrtGetApiBase") : nullptr;
    if (entry == nullptr) {
      throw CallFailed(Code::kUnavailable,
                       std::string("the agent cannot load ONNX Runtime: ") + ::dlerror());
    }
    const ApiBase* const base = reinterpret_cast<const ApiBase* (*)()>(entry)();
    table_ = base->table(kApiVersion);
    if (table_ == nullptr) {
      throw CallFailed(Code::kUnsupported, std::string("the agent has ONNX Runtime ") +
                                               base->release() + ", and needs 1.16 or later");
    }
    call(kCreateEnv, kLogErrorsOnly, "stoker", &environment_);
    call(kDisableTelemetryEvents, environment_);
  }

  const Environment* environment() const { return environment_; }

  template <class Signature>
  Signature* find(Function<Signature> function) const {
    return reinterpret_cast<Signature*>(table_[function.place]);
  }

  /// Calls a function, and throws `CallFailed` if it fails.
  template <class Signature, class... Arguments>
  void call(Function<Signature> function, Arguments... arguments) const {
    const Owned<Failure> failure(find(function)(arguments...), find(kReleaseStatus));
    if (failure) {
      const int code = find(kGetErrorCode)(failure.get());
      throw CallFailed(code == kInvalidProtobuf || code == kInvalidGraph ? Code::kCorrupt
                       : code == kNotImplemented                         ? Code::kUnsupported
                                                                         : Code::kInvalidArgument,
                       std::string("ONNX Runtime: ") + find(kGetErrorMessage)(failure.get()));
    }
  }

  /// Calls a function whose last parameter receives a new object, which `release` frees.
  template <class Object, class Signature, class... Arguments>
  Owned<Object> create(Release<Object> release, Function<Signature> function,
                       Arguments... arguments) const {
    Object* created = nullptr;
    call(function, arguments..., &created);
    return {created, find(release)};
  }

 private:
  const Slot* table_ = nullptr;
  Environment* environment_ = nullptr;
};

class OnnxOutputs final : public ModelOutputs {
 public:
  OnnxOutputs(const Library& library, std::vector<Owned<Value>> values)
      : values_(std::move(values)), shapes_(values_.size()) {
    for (std::size_t i = 0; i < values_.size(); ++i) {
      const auto described =
          library.create(kReleaseTensorTypeAndShapeInfo, kGetTensorTypeAndShape, values_[i].get());
      int type = 0;
      std::size_t ndim = 0;
      library.call(kGetTensorElementType, described.get(), &type);
      if (type >= std::ssize(kOnnxTypes) || kOnnxTypes.at(type).bits == 0) {
        throw std::invalid_argument("it has an output of a data type that Stoker cannot pass");
      }
      library.call(kGetDimensionsCount, described.get(), &ndim);
      shapes_[i].resize(ndim);
      library.call(kGetDimensions, described.get(), shapes_[i].data(), ndim);
      views_.push_back({.ndim = static_cast<int32_t>(ndim),
                        .dtype = kOnnxTypes.at(type),
                        .shape = shapes_[i].data()});
      library.call(kGetTensorMutableData, values_[i].get(), &views_.back().data);
    }
  }

  std::vector<dlpack::Tensor> describe() const override { return views_; }

  void copy_to(std::span<const dlpack::Tensor> places) const override {
    for (std::size_t i = 0; i < places.size(); ++i) {
      if (const std::size_t bytes = dense_bytes(views_.at(i)); bytes != 0) {
        std::memcpy(places[i].data, views_[i].data, bytes);
      }
    }
  }

 private:
  const std::vector<Owned<Value>> values_;
  std::vector<std::vector<int64_t>> shapes_;
  std::vector<dlpack::Tensor> views_;
};

Owned<Session> open_session(const Library& library, const OnnxRequest& request) {
  const auto options = library.create(kReleaseSessionOptions, kCreateSessionOptions);
  library.call(kSetIntraOpNumThreads, options.get(), request.threads);
  // Otherwise its threads would go on spinning after each call, on cores that the client needs.
  library.call(kAddSessionConfigEntry, options.get(), "session.force_spinning_stop", "1");
  if (request.gpu) {
    const auto cuda = library.create(kReleaseCUDAProviderOptions, kCreateCUDAProviderOptions);
    const std::string ordinal = std::to_string(*request.gpu);
    const char* const key = "device_id";
    const char* const value = ordinal.c_str();
    library.call(kUpdateCUDAProviderOptions, cuda.get(), &key, &value, 1U);
    library.call(kSessionOptionsAppendExecutionProviderCudaV2, options.get(), cuda.get());
  }
  return library.create(kReleaseSession, kCreateSession, library.environment(),
                        request.model.c_str(), options.get());
}

std::vector<const char*> as_c_strings(const std::vector<std::string>& names) {
  std::vector<const char*> pointers(names.size());
  std::ranges::transform(names, pointers.begin(), std::mem_fn(&std::string::c_str));
  return pointers;
}

class OnnxRunner final : public ModelRunner {
 public:
  OnnxRunner(const Library& library, const OnnxRequest& request)
      : library_(library),
        session_(open_session(library, request)),
        host_memory_(library.create(kReleaseMemoryInfo, kCreateCpuMemoryInfo, kDeviceAllocator,
                                    kDefaultMemory)),
        input_names_(list_names(kSessionGetInputCount, kSessionGetInputName)),
        output_names_(list_names(kSessionGetOutputCount, kSessionGetOutputName)) {}

  std::unique_ptr<ModelOutputs> run(std::span<const dlpack::Tensor> inputs) override {
    if (inputs.size() != input_names_.size()) {
      throw std::invalid_argument("ONNX Runtime finds " + std::to_string(input_names_.size()) +
                                  " inputs in it");
    }
    std::vector<Owned<Value>> borrowed;
    std::vector<const Value*> arguments;
    for (const dlpack::Tensor& input : inputs) {
      arguments.push_back(borrowed.emplace_back(borrow(input)).get());
    }
    std::vector<Value*> results(output_names_.size());
    library_.call(kRun, session_.get(), nullptr, as_c_strings(input_names_).data(),
                  arguments.data(), arguments.size(), as_c_strings(output_names_).data(),
                  results.size(), results.data());
    std::vector<Owned<Value>> owned;
    owned.reserve(results.size());
    for (Value* const result : results) {
      owned.emplace_back(result, library_.find(kReleaseValue));
    }
    return std::make_unique<OnnxOutputs>(library_, std::move(owned));
  }

 private:
  std::vector<std::string> list_names(decltype(kSessionGetInputCount) get_count,
                                      decltype(kSessionGetInputName) get_name) const {
    Allocator* allocator = nullptr;
    std::size_t count = 0;
    library_.call(kGetAllocatorWithDefaultOptions, &allocator);
    library_.call(get_count, session_.get(), &count);
    std::vector<std::string> names;
    for (std::size_t i = 0; i < count; ++i) {
      char* name = nullptr;
      library_.call(get_name, session_.get(), i, allocator, &name);
      names.emplace_back(name);
      library_.call(kAllocatorFree, allocator, name);
    }
    return names;
  }

  /// Wraps a dense view's memory as a value, without copying or owning it.
  Owned<Value> borrow(const dlpack::Tensor& view) const {
    const auto type = std::ranges::find(kOnnxTypes, view.dtype) - kOnnxTypes.begin();
    return library_.create(kReleaseValue, kCreateTensorWithDataAsOrtValue, host_memory_.get(),
                           view.data, dense_bytes(view), view.shape,
                           static_cast<std::size_t>(view.ndim), static_cast<int>(type));
  }

  const Library& library_;
  const Owned<Session> session_;
  const Owned<MemoryInfo> host_memory_;
  const std::vector<std::string> input_names_;
  const std::vector<std::string> output_names_;
};

/// Removes a start such as "/src/model.cc:256 void Model::load(int) " from a message.
std::string_view without_source_location(std::string_view message) {
  const std::size_t end = message.starts_with('/') ? message.find(") ") : std::string_view::npos;
  return end == std::string_view::npos ? message : message.substr(end + 2);
}

/// ONNX Runtime has one code for most of what it finds wrong with a file, and names the agent's
/// copy of it. This gives such an error the code for its cause, and only the words that explain it.
Error explain_failed_load(const CallFailed& problem, const std::string& file) {
  const std::string_view message = problem.what();
  const std::string mark = file + " failed:";
  const std::size_t at = message.find(mark);
  if (at == std::string_view::npos) {
    return {problem.code, problem.what()};
  }
  const std::string cause =
      "ONNX Runtime: " + std::string(without_source_location(message.substr(at + mark.size())));
  const auto says = [&](std::string_view words) { return cause.find(words) != std::string::npos; };
  if (says("Unsupported model IR version") || says("is under development")) {
    return {Code::kUnsupported,
            cause + " (upgrade onnxruntime, or export the model for an older version)"};
  }
  return {says("is not a registered function/op") ? Code::kUnsupported
          : says("bad_alloc")                     ? problem.code
                                                  : Code::kCorrupt,
          cause};
}

Result<std::unique_ptr<ModelRunner>> load(const OnnxRequest& request) {
  try {
    static const Library library(request.library);
    return std::make_unique<OnnxRunner>(library, request);
  } catch (const CallFailed& problem) {
    return explain_failed_load(problem, request.model);
  }
}

}  // namespace
}  // namespace stoker::agent::ort

stoker::agent::OnnxLoad* stoker_onnx() { return stoker::agent::ort::load; }
