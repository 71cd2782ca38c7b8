#include "device_agent/backends/cuda/devices.h"

#include <fcntl.h>

#include <algorithm>

#include "device_agent/backends/backend.h"
#include "services/contracts/device/cuda_context.h"

namespace stoker::cuda {
namespace {

Result<uint32_t> attribute(DeviceId device, DeviceAttribute which) {
  int value = 0;
  STOKER_TRY(driver().cuDeviceGetAttribute(&value, which, device));
  return static_cast<uint32_t>(value);
}

Status check_sharing(DeviceId device) {
  STOKER_ASSIGN(const uint32_t mapping, attribute(device, DeviceAttribute::kHasVirtualMemory));
  STOKER_ASSIGN(const uint32_t handles, attribute(device, DeviceAttribute::kHasDescriptorHandles));
  if (mapping == 0 || handles == 0) {
    return fail(Code::kUnavailable, "the NVIDIA driver cannot share memory by file descriptor");
  }
  return {};
}

/// Makes a small allocation to learn whether the GPU responds. A query would not do, since the
/// driver answers most of them from its own records, even for a GPU that has fallen off the bus.
Status check_responds(const AllocationProperties& properties, std::size_t granularity) {
  AllocationHandle allocation = 0;
  const Status created = driver().cuMemCreate(&allocation, granularity, &properties, 0);
  if (!created) {
    return created.error().code == Code::kOutOfMemory ? Status() : created;
  }
  return driver().cuMemRelease(allocation);
}

}  // namespace

Result<uint32_t> count_devices() {
  STOKER_TRY(load_driver());
  int count = 0;
  STOKER_TRY(driver().cuDeviceGetCount(&count));
  if (count > 0) {
    // Sharing is a feature of the driver, so the first GPU speaks for all. Failing here reports the
    // GPUs as absent, whereas failing in `describe_device` would report them as lost.
    STOKER_ASSIGN(const DeviceId first, device_at(0));
    STOKER_TRY(check_sharing(first));
  }
  return static_cast<uint32_t>(count);
}

Result<StokerDeviceInfo> describe_device(int ordinal) {
  using enum DeviceAttribute;
  STOKER_ASSIGN(const DeviceId device, device_at(ordinal));
  StokerDeviceInfo info{.struct_size = sizeof info,
                        .memory_kind = STOKER_MEMORY_CUDA,
                        .driver_version = static_cast<uint32_t>(driver().version)};
  uint32_t major = 0;
  uint32_t minor = 0;
  for (const auto& [value, which] : {std::pair(&major, kCapabilityMajor),
                                     {&minor, kCapabilityMinor},
                                     {&info.compute_units, kMultiprocessors},
                                     {&info.max_grid[0], kMaxGridX},
                                     {&info.max_grid[1], kMaxGridY},
                                     {&info.max_grid[2], kMaxGridZ},
                                     {&info.max_block[0], kMaxBlockX},
                                     {&info.max_block[1], kMaxBlockY},
                                     {&info.max_block[2], kMaxBlockZ},
                                     {&info.max_block_threads, kMaxBlockThreads},
                                     {&info.max_shared_bytes, kMaxSharedBytesOptIn}}) {
    STOKER_ASSIGN(*value, attribute(device, which));
  }
  agent::copy_text(info.target, fmt::format("sm_{}{}", major, minor));
  STOKER_TRY(driver().cuDeviceGetName(info.model, sizeof info.model, device));
  STOKER_TRY(driver().cuDeviceTotalMem_v2(&info.memory_bytes, device));
  Uuid uuid{};
  STOKER_TRY(driver().cuDeviceGetUuid_v2(&uuid, device));
  std::ranges::copy(uuid, info.uuid);
  const AllocationProperties properties{.location = {.id = device}};
  STOKER_TRY(
      driver().cuMemGetAllocationGranularity(&info.granularity, &properties, kMinimumGranularity));
  STOKER_TRY(check_responds(properties, info.granularity));
  return info;
}

Result<Fd> allocate(int ordinal, uint64_t size) {
  STOKER_ASSIGN(const DeviceId device, device_at(ordinal));
  const AllocationProperties properties{.location = {.id = device}};
  AllocationHandle allocation = 0;
  STOKER_TRY(driver().cuMemCreate(&allocation, size, &properties, 0));
  int descriptor = -1;
  const Status exported =
      driver().cuMemExportToShareableHandle(&descriptor, allocation, kHandleIsDescriptor, 0);
  Fd memory(exported ? descriptor : -1);
  STOKER_TRY(driver().cuMemRelease(allocation));
  STOKER_TRY(exported);
  ::fcntl(memory.get(), F_SETFD, FD_CLOEXEC);
  return memory;
}

}  // namespace stoker::cuda
