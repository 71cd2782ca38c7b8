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

/// While this is on, the calling thread's launches, copies and loans wait for no borrower's work.
/// The caller must then itself wait for the streams that use the memory concerned.
void let_caller_order_streams(bool on);

/// Whether this process uses that GPU through NVIDIA's Multi-Process Service, whose clients share
/// their faults. It is false if the driver cannot tell.
bool is_under_mps(std::string_view uuid);

/// Turns "cuda" or "cuda:N" into "cuda:UUID". The ordinal means the GPU that this process calls by
/// that number, and the agent may number its GPUs differently. Other names are returned unchanged,
/// as is any name if this process has no driver.
Result<std::string> identify_cuda_device(std::string_view name);

}  // namespace stoker::agent
