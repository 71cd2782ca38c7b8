#include "device_agent/executor/onnx_loader.h"

#include <dlfcn.h>

#include "common/process/subprocess.h"

namespace stoker::agent {

Path onnx_plugin() { return program_directory().parent_path() / "libexec/stoker/onnx-runtime.so"; }

Result<std::unique_ptr<ModelRunner>> load_onnx(const OnnxRequest& request) {
  if (request.library.empty()) {
    return fail(Code::kUnavailable,
                "the device was opened before the agent had ONNX Runtime; open it again");
  }
  void* const plugin = ::dlopen(onnx_plugin().c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const entry = plugin != nullptr ? ::dlsym(plugin, "stoker_onnx") : nullptr;
  if (entry == nullptr) {
    return fail(Code::kUnavailable, "the agent cannot load its ONNX plug-in: {}", ::dlerror());
  }
  return reinterpret_cast<decltype(&stoker_onnx)>(entry)()(request);
}

}  // namespace stoker::agent
