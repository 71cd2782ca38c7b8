#pragma once

#include <string>

#include "common/fd.h"
#include "device_agent/agent_settings.h"
#include "services/stack/home.h"

/// What the agent's host provides for running models: a place for their files, the libraries that
/// run them, and a processor.
namespace stoker::agent {

/// The folder that holds a subfolder of code for each loaded model. An executor can open the files
/// in it, but where Linux has Landlock it cannot list them to find another client's.
Path models_folder(const Home& home);
/// Creates the folder, and empties it of what earlier agents left, unless one of them is still
/// serving its last clients. Keep the result for as long as the folder is in use. Errors are
/// ignored, since they should fail only the loading of models, and not the agent's start.
Fd claim_models_folder(const Home& home);

/// Returns the folder of PyTorch's libraries. If models cannot run here, the `Unavailable` error
/// says what to do.
Result<Path> find_libtorch(const AgentSettings& settings);
/// Returns the path of ONNX Runtime's library, with the same kind of error.
Result<Path> find_onnxruntime(const AgentSettings& settings);

/// Lists the architecture and its vector extensions as AOTInductor names them in a package, such as
/// "x86_64 AVX2 AVX512".
std::string describe_processor();

}  // namespace stoker::agent
