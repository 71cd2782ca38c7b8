#pragma once

#include <optional>
#include <string>

#include "device_agent/executor/model_runner.h"
#include "stoker/result.h"

/// The interface between an executor and the plug-in that calls ONNX Runtime. Both come from the
/// same release, so this is plain C++ with no stable ABI.
namespace stoker::agent {

struct OnnxRequest {
  /// The path of libonnxruntime. A process keeps the first one that loads.
  std::string library;
  /// The path of the model, with its external weights beside it.
  std::string model;
  /// The threads that one operator may use.
  int threads = 1;
  /// The ordinal of the GPU for the CUDA execution provider. If absent, the model runs on the CPU.
  std::optional<int> gpu;
};

/// Loads a model. Whatever the provider, the runner takes and fills dense tensors in host memory.
using OnnxLoad = Result<std::unique_ptr<ModelRunner>>(const OnnxRequest& request);

}  // namespace stoker::agent

/// The plug-in's only export.
extern "C" [[gnu::visibility("default")]] stoker::agent::OnnxLoad* stoker_onnx();
