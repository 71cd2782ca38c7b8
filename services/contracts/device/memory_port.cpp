#include "services/contracts/device/memory_port.h"

#include "services/contracts/device/cuda_memory_port.h"
#include "services/schema/agent.capnp.h"

namespace stoker::agent {

Result<std::unique_ptr<MemoryPort>> open_memory_port(uint32_t kind, std::string_view uuid) {
  using Kind = schema::AgentDevice::MemoryKind;
  if (kind == static_cast<uint32_t>(Kind::HOST)) {
    return host_memory_port();
  }
  if (kind == static_cast<uint32_t>(Kind::CUDA)) {
    return cuda_memory_port(uuid);
  }
  return fail(Code::kUnsupported, "this release cannot map the memory of device {}; upgrade it",
              uuid);
}

}  // namespace stoker::agent
