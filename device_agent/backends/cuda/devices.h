#pragma once

#include <cstdint>

#include "common/fd.h"
#include "stoker/backend.h"

/// The part of the CUDA back end that runs in the supervisor. It never creates a CUDA context, so a
/// kernel's fault cannot poison the supervisor, and no GPU memory goes to a context of its own.
namespace stoker::cuda {

/// `Unavailable` if there is no driver, or the driver cannot share memory by descriptor.
Result<uint32_t> count_devices();
/// Also checks that the GPU still responds, and fails if it does not.
Result<StokerDeviceInfo> describe_device(int ordinal);
/// Allocates `size` bytes of GPU memory, a multiple of the device's granularity. The memory is
/// freed once the returned descriptor, its copies and its mappings are all gone.
Result<Fd> allocate(int ordinal, uint64_t size);

}  // namespace stoker::cuda
