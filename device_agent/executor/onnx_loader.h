#pragma once

#include "common/files/file_system.h"
#include "device_agent/executor/onnx_runtime.h"

namespace stoker::agent {

/// The path of the plug-in that runs ONNX models.
Path onnx_plugin();

/// Loads the plug-in, leaves it loaded, and has it load the model. `Unavailable` if the plug-in or
/// ONNX Runtime cannot be loaded. Thread-safe.
Result<std::unique_ptr<ModelRunner>> load_onnx(const OnnxRequest& request);

}  // namespace stoker::agent
