// The Vulkan back end's function table. Its memory is memfds that the driver imports, a kernel is a
// compute pipeline, and a launch is a dispatch.
#include <unistd.h>

#include <cstring>

#include "device_listing.h"
#include "failure.h"
#include "stream.h"

struct StokerDevice {
  explicit StokerDevice(uint32_t ordinal) : device(ordinal) {}

  stoker::vulkan::Device device;
  stoker::vulkan::AddressSpace memory{device};
};

namespace stoker::vulkan {
namespace {

/// The devices that `count_devices` found, in the supervisor. `describe_device` answers from this
/// list, because it is called every second and asking the drivers takes too long.
std::vector<StokerDeviceInfo> listed_devices;

StokerStatus count_devices(uint32_t* count, StokerError* error) {
  return attempt(error, [&] {
    listed_devices = list_devices();
    *count = static_cast<uint32_t>(listed_devices.size());
  });
}

StokerStatus describe_device(uint32_t ordinal, StokerDeviceInfo* info, StokerError* /*error*/) {
  std::memcpy(info, &listed_devices[ordinal], std::min(info->struct_size, sizeof *info));
  return STOKER_OK;
}

StokerStatus allocate(uint32_t /*ordinal*/, uint64_t size, int* fd, StokerError* error) {
  return attempt(error, [&] { *fd = allocate_shared(size); });
}

StokerStatus open_device(uint32_t ordinal, StokerDevice** device, StokerError* error) {
  return attempt(error, [&] { *device = new StokerDevice(ordinal); });
}

StokerStatus import_memory(StokerDevice* device, int fd, uint64_t size, int read_only,
                           StokerMemory** memory, uint64_t* address, StokerError* error) {
  return attempt(error, [&] {
    Memory& imported = device->memory.import(fd, size, read_only != 0);
    *memory = reinterpret_cast<StokerMemory*>(&imported);
    *address = reinterpret_cast<uint64_t>(imported.data());
  });
}

void release_memory(StokerDevice* device, StokerMemory* memory) {
  device->memory.release(*reinterpret_cast<Memory*>(memory));
}

StokerStatus write_memory(StokerDevice* /*device*/, uint64_t address, const void* from,
                          uint64_t size, StokerError* /*error*/) {
  std::memcpy(reinterpret_cast<void*>(address), from, size);
  return STOKER_OK;
}

StokerStatus read_memory(StokerDevice* /*device*/, uint64_t address, void* to, uint64_t size,
                         StokerError* /*error*/) {
  std::memcpy(to, reinterpret_cast<const void*>(address), size);
  return STOKER_OK;
}

StokerStatus load_kernel(StokerDevice* device, const StokerKernelSource* source,
                         StokerKernel** kernel, StokerError* error) {
  return attempt(error, [&] {
    std::string binary(source->binary_size, '\0');
    if (::pread(source->binary_fd, binary.data(), binary.size(), 0) != std::ssize(binary)) {
      refuse("cannot read its binary");
    }
    *kernel = reinterpret_cast<StokerKernel*>(
        new Kernel(device->device, words_of(binary), source->entry));
  });
}

void unload_kernel(StokerDevice* /*device*/, StokerKernel* kernel) {
  delete reinterpret_cast<Kernel*>(kernel);
}

StokerStatus create_stream(StokerDevice* device, StokerStream** stream, StokerError* error) {
  return attempt(error, [&] {
    *stream = reinterpret_cast<StokerStream*>(new Stream(device->device, device->memory));
  });
}

StokerStatus launch(StokerStream* stream, StokerKernel* kernel, const StokerLaunch* launch,
                    StokerError* error) {
  return attempt(error, [&] {
    reinterpret_cast<Stream*>(stream)->launch(*reinterpret_cast<Kernel*>(kernel), *launch);
  });
}

StokerStatus poll_stream(StokerStream* stream, uint32_t* unfinished, StokerError* error) {
  return attempt(error, [&] { *unfinished = reinterpret_cast<Stream*>(stream)->poll(); });
}

void describe_kernel(StokerKernel* kernel, StokerKernelLimits* limits) {
  reinterpret_cast<Kernel*>(kernel)->describe(*limits);
}

constexpr StokerBackend kBackend{.struct_size = sizeof(StokerBackend),
                                 .abi_major = STOKER_ABI_MAJOR,
                                 .abi_minor = STOKER_ABI_MINOR,
                                 .name = "vulkan",
                                 .flags = STOKER_BACKEND_HAS_DRIVER,
                                 .count_devices = count_devices,
                                 .describe_device = describe_device,
                                 .allocate = allocate,
                                 .open_device = open_device,
                                 .import_memory = import_memory,
                                 .release_memory = release_memory,
                                 .write_memory = write_memory,
                                 .read_memory = read_memory,
                                 .load_kernel = load_kernel,
                                 .unload_kernel = unload_kernel,
                                 .create_stream = create_stream,
                                 .launch = launch,
                                 .poll_stream = poll_stream,
                                 .describe_kernel = describe_kernel};

}  // namespace
}  // namespace stoker::vulkan

const StokerBackend* stoker_backend() { return &stoker::vulkan::kBackend; }
