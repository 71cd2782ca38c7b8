// The two devices: which is current, which have a context, and what they say of themselves.

#include <array>
#include <cstring>

#include "runtime.h"

namespace stoker::runtime_double {
namespace {

thread_local int current = 0;
std::array<bool, kDevices> has_context{};

/// The offsets of the fields of `cudaDeviceProp` that moved between releases.
struct PropertyOffsets {
  std::size_t size, multiprocessors, pci_bus, multiprocessor_threads, multiprocessor_registers;
};

Error describe(char* properties, int device, const PropertyOffsets& offsets) {
  const Call call("cudaGetDeviceProperties");
  const auto set = [&](std::size_t offset, auto value) {
    std::memcpy(properties + offset, &value, sizeof value);
  };
  std::memset(properties, 0, offsets.size);
  set(0, std::to_array("Stand-in"));
  set(256, device + 1);                         // uuid
  set(288, kDeviceBytes);                       // totalGlobalMem
  set(296, std::size_t{48} << 10U);             // sharedMemPerBlock
  set(308, 32);                                 // warpSize
  set(320, 1024);                               // maxThreadsPerBlock
  set(324, std::array{1024, 1024, 64});         // maxThreadsDim
  set(336, std::array{1 << 30, 65535, 65535});  // maxGridSize
  set(360, 9);                                  // major
  set(offsets.multiprocessors, 132);
  set(offsets.pci_bus, 0x1a + device);
  set(offsets.multiprocessor_threads, 2048);
  set(offsets.multiprocessor_registers, 65536);
  return kSuccess;
}

Error answer(const char* name, int* result, int value) {
  const Call call(name);
  *result = value;
  return kSuccess;
}

Error only_count(const char* name) {
  const Call call(name);
  return kSuccess;
}

}  // namespace

int use_device() {
  has_context.at(current) = true;
  return current;
}

EXPORTED Error cudaGetDeviceCount(int* number) { return answer(__func__, number, kDevices); }

EXPORTED Error cudaGetDevice(int* device) { return answer(__func__, device, current); }

EXPORTED Error cudaDriverGetVersion(int* version) { return answer(__func__, version, 13000); }

EXPORTED Error cudaDeviceGetAttribute(int* value, int, int) { return answer(__func__, value, 1); }

EXPORTED Error cudaDeviceCanAccessPeer(int* can, int, int) { return answer(__func__, can, 0); }

EXPORTED Error cudaSetDevice(int device) {
  const Call call(__func__);
  if (device < 0 || device >= kDevices) {
    return fail(kInvalidDevice);
  }
  current = device;
  use_device();
  return kSuccess;
}

EXPORTED Error cudaGetDeviceProperties(char* properties, int device) {
  return describe(properties, device, {1008, 384, 568, 604, 632});
}

/// Its name in CUDA 12.
EXPORTED Error cudaGetDeviceProperties_v2(char* properties, int device) {
  return describe(properties, device, {1032, 388, 584, 624, 648});
}

/// PyTorch asks the driver this, which is why the library has the driver's name.
EXPORTED Error cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  const Call call(__func__);
  *flags = 0;
  *is_active = static_cast<int>(has_context.at(device));
  return kSuccess;
}

// These ignore their arguments, and so do not declare them.
EXPORTED Error cudaLaunchKernel() { return only_count(__func__); }

EXPORTED Error cudaLaunchKernelExC() { return only_count("cudaLaunchKernel"); }

// NOLINTBEGIN(bugprone-reserved-identifier): these are the runtime's names.
EXPORTED Error __cudaLaunchKernel() { return only_count("cudaLaunchKernel"); }

EXPORTED Error __cudaGetKernel(void** kernel, void* function) {
  *kernel = function;
  return kSuccess;
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace stoker::runtime_double
