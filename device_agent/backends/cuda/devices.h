#pragma once

#include <cstdint>

#include "common/fd.h"
#include "stoker/backend.h"

/// The supervisor's half of the CUDA back end. It makes no context, so no kernel's error can stick
/// to it, and it takes none of the GPU's memory for itself.
namespace stoker::cuda {

Result<uint32_t> count_devices();
/// Fails if the device does not answer.
Result<StokerDeviceInfo> describe_device(int ordinal);
/// Memory that the descriptor alone keeps alive.
Result<Fd> allocate(int ordinal, uint64_t size);

}  // namespace stoker::cuda
