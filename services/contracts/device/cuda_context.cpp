#include "services/contracts/device/cuda_context.h"

#include "common/bytes.h"

namespace stoker::cuda {

Result<DeviceId> device_at(int ordinal) {
  STOKER_TRY(load_driver());
  DeviceId device = 0;
  STOKER_TRY(driver().cuDeviceGet(&device, ordinal));
  return device;
}

Result<Context> Context::retain(int ordinal) {
  Context context;
  STOKER_ASSIGN(context.device_, device_at(ordinal));
  const Status retained = driver().cuDevicePrimaryCtxRetain(&context.handle_, context.device_);
  int mode = kComputeModeDefault;
  if (!retained &&
      driver().cuDeviceGetAttribute(&mode, DeviceAttribute::kComputeMode, context.device_) &&
      mode != kComputeModeDefault) {
    return fail(Code::kUnavailable,
                "the GPU's compute mode keeps a client and its executor from both using it: {}; "
                "run nvidia-smi -c DEFAULT",
                retained.error().message);
  }
  STOKER_TRY(retained);
  return context;
}

Status Context::upload(Address to, const void* from, std::uint64_t size,
                       StreamHandle stream) const {
  return enter([&]() -> Status {
    STOKER_TRY(driver().cuMemcpyHtoDAsync_v2(to, from, size, stream));
    return driver().cuStreamSynchronize(stream);
  });
}

Status Context::download(void* to, Address from, std::uint64_t size, StreamHandle stream) const {
  return enter([&]() -> Status {
    STOKER_TRY(driver().cuMemcpyDtoHAsync_v2(to, from, size, stream));
    return driver().cuStreamSynchronize(stream);
  });
}

Result<std::unique_ptr<MappedMemory>> MappedMemory::map(const Context& context, int descriptor,
                                                        std::uint64_t size, Access access) {
  auto memory = std::make_unique<MappedMemory>(context, size);
  if (const Status imported = context.enter([&] { return memory->import(descriptor, access); });
      !imported) {
    return within(fmt::format("cannot map {} of GPU memory", Bytes{size}), imported.error());
  }
  return memory;
}

MappedMemory::~MappedMemory() {
  // This fails only after a fault has ruined the context, or while the process is exiting. Nothing
  // could be done in either case.
  std::ignore = context_.enter([this]() -> Status {
    if (mapped_) {
      STOKER_TRY(driver().cuMemUnmap(address(), size_));
    }
    return reserved_ != 0 ? driver().cuMemAddressFree(reserved_, size_ + 2 * guard_) : Status();
  });
}

Status MappedMemory::import(int descriptor, Access access) {
  const Location location{.id = context_.device()};
  const AllocationProperties properties{.location = location};
  STOKER_TRY(driver().cuMemGetAllocationGranularity(&guard_, &properties, kMinimumGranularity));
  STOKER_TRY(driver().cuMemAddressReserve(&reserved_, size_ + 2 * guard_, guard_, 0, 0));
  // The driver takes the descriptor as the value of a pointer, although it exports one by writing
  // through a pointer.
  AllocationHandle allocation = 0;
  STOKER_TRY(driver().cuMemImportFromShareableHandle(
      &allocation, reinterpret_cast<void*>(std::intptr_t{descriptor}), kHandleIsDescriptor));
  const Status mapped = driver().cuMemMap(address(), size_, 0, allocation, 0);
  mapped_ = mapped.ok();
  // The mapping keeps the memory alive, so the handle is no longer needed.
  STOKER_TRY(driver().cuMemRelease(allocation));
  STOKER_TRY(mapped);
  const AccessGrant grant{location, access};
  return driver().cuMemSetAccess(address(), size_, &grant, 1);
}

}  // namespace stoker::cuda
