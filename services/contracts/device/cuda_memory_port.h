#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "services/contracts/device/memory_port.h"

namespace stoker::agent {

/// `Unavailable` if this process cannot see the GPU with that UUID.
Result<std::unique_ptr<MemoryPort>> cuda_memory_port(std::string_view uuid);

/// Waits for all that this process has queued on a GPU. Does nothing for any other device.
Status await_gpu_work(dlpack::Device device);

/// Turns "cuda" or "cuda:N", as this process numbers its GPUs, into "cuda:UUID", since the agent
/// may number them otherwise. Other names, and all where this process has no driver, are unchanged.
Result<std::string> identify_cuda_device(std::string_view name);

}  // namespace stoker::agent
