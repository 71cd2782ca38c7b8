// Stands in for the loader, so that an agent takes models whether or not its build found PyTorch.
#include "device_agent/executor/torch_loader.h"

namespace stoker::agent {

Path torch_plugin() { return "/proc/self/exe"; }

Result<const libtorch::Runtime*> load_torch(const Path& /*folder*/, bool /*with_cuda*/) {
  return fail(Code::kUnavailable, "the fuzzer loads no libtorch");
}

}  // namespace stoker::agent
