#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "services/contracts/device/memory_port.h"

namespace stoker::agent {

/// Returns the port for the GPU with that UUID. `Unavailable` if this process cannot see that GPU.
Result<std::unique_ptr<MemoryPort>> cuda_memory_port(std::string_view uuid);

/// Waits for all the work that this process has queued on a GPU, on any stream. It does nothing if
/// `device` is not a GPU.
Status await_gpu_work(dlpack::Device device);

/// Turns "cuda" or "cuda:N" into "cuda:UUID". The ordinal means the GPU that this process calls by
/// that number, and the agent may number its GPUs differently. Other names are returned unchanged,
/// as is any name if this process has no driver.
Result<std::string> identify_cuda_device(std::string_view name);

}  // namespace stoker::agent
