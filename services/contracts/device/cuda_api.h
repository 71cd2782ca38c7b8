#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

/// Stoker's own declarations of the part of CUDA's driver API that it uses, so that it builds
/// without the CUDA toolkit. Values and layouts are those of cuda.h. Where that header is
/// installed, declarations_test.cpp checks all of them against it.
namespace stoker::cuda {

/// The first CUDA release that has every function below, numbered as by `cuDriverGetVersion`.
inline constexpr int kOldestDriver = 12040;

/// `CUresult`. The driver may also return values that are not listed.
enum class Outcome : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kNoBinaryForGpu = 209,
  kInvalidPtx = 218,
  kJitCompilerNotFound = 221,
  kUnsupportedPtxVersion = 222,
  kJitDisabled = 223,
  kContained = 226,
  kInvalidSource = 300,
  kSymbolNotFound = 302,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
  kLaunchOutOfResources = 701,
  kLaunchTimeout = 702,
  kAssert = 710,
  kHardwareStackError = 714,
  kIllegalInstruction = 715,
  kMisalignedAddress = 716,
  kInvalidAddressSpace = 717,
  kInvalidPc = 718,
  kLaunchFailed = 719,
  kTensorMemoryLeak = 721,
  kInvalidClusterSize = 912,
  kUnknown = 999,
};

enum class DeviceAttribute : int {
  kMaxBlockThreads = 1,
  kMaxBlockX = 2,
  kMaxBlockY = 3,
  kMaxBlockZ = 4,
  kMaxGridX = 5,
  kMaxGridY = 6,
  kMaxGridZ = 7,
  kMultiprocessors = 16,
  kComputeMode = 20,
  kCapabilityMajor = 75,
  kCapabilityMinor = 76,
  kMaxSharedBytesOptIn = 97,
  kHasVirtualMemory = 102,
  kHasDescriptorHandles = 103,
  kIsUnderMps = 133,
};

enum class FunctionAttribute : int {
  kMaxBlockThreads = 0,
  kStaticSharedBytes = 1,
  kMaxDynamicSharedBytes = 8,
};

enum class JitOption : int { kErrorLog = 5, kErrorLogSize = 6 };
enum class Access : int { kRead = 1, kReadWrite = 3 };

inline constexpr int kComputeModeDefault = 0;
inline constexpr int kHandleIsDescriptor = 1;
inline constexpr int kLocationIsDevice = 1;
inline constexpr int kAllocationIsPinned = 1;
inline constexpr int kMinimumGranularity = 0;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventTimed = 0;
inline constexpr unsigned kEventUntimed = 2;

using DeviceId = int;
using Address = unsigned long long;
using AllocationHandle = unsigned long long;
using ContextHandle = struct OpaqueContext*;
using ModuleHandle = struct OpaqueModule*;
using FunctionHandle = struct OpaqueFunction*;
using StreamHandle = struct OpaqueStream*;
using EventHandle = struct OpaqueEvent*;
using GraphHandle = struct OpaqueGraph*;
using NodeHandle = struct OpaqueNode*;
using GraphExecHandle = struct OpaqueGraphExec*;
using Uuid = std::array<std::uint8_t, 16>;

/// The current context's legacy default stream. DLPack gives it the number 1 too.
inline StreamHandle legacy_stream() { return reinterpret_cast<StreamHandle>(1); }

/// `CUmemLocation`.
struct Location {
  int type = kLocationIsDevice;
  DeviceId id = 0;
};

/// `CUmemAllocationProp`. The defaults ask for device memory that can be exported as a descriptor.
struct AllocationProperties {
  int type = kAllocationIsPinned;
  int handle_types = kHandleIsDescriptor;
  Location location;
  void* windows_metadata = nullptr;
  std::array<std::uint8_t, 8> flags{};
};

/// `CUmemAccessDesc`.
struct AccessGrant {
  Location location;
  Access access = Access::kRead;
};

/// `CUDA_KERNEL_NODE_PARAMS`, which describes one launch.
struct KernelNode {
  FunctionHandle function = nullptr;
  std::array<unsigned, 3> grid{};
  std::array<unsigned, 3> block{};
  unsigned shared_bytes = 0;
  void** parameters = nullptr;
  void** extra = nullptr;
  void* library_kernel = nullptr;
  ContextHandle context = nullptr;
};

}  // namespace stoker::cuda

/// X(the exported symbol, its parameters...). Each returns an `Outcome`.
// clang-format off
#define STOKER_CUDA_FUNCTIONS(X)                                                                   \
  X(cuDriverGetVersion, int*)                                                                      \
  X(cuGetErrorName, Outcome, const char**)                                                         \
  X(cuGetErrorString, Outcome, const char**)                                                       \
  X(cuInit, unsigned)                                                                              \
  X(cuDeviceGetCount, int*)                                                                        \
  X(cuDeviceGet, DeviceId*, int)                                                                   \
  X(cuDeviceGetName, char*, int, DeviceId)                                                         \
  X(cuDeviceGetUuid_v2, Uuid*, DeviceId)                                                           \
  X(cuDeviceTotalMem_v2, std::size_t*, DeviceId)                                                   \
  X(cuDeviceGetAttribute, int*, DeviceAttribute, DeviceId)                                         \
  X(cuDevicePrimaryCtxRetain, ContextHandle*, DeviceId)                                            \
  X(cuCtxPushCurrent_v2, ContextHandle)                                                            \
  X(cuCtxPopCurrent_v2, ContextHandle*)                                                            \
  X(cuCtxSynchronize, void)                                                                        \
  X(cuMemGetAllocationGranularity, std::size_t*, const AllocationProperties*, int)                 \
  X(cuMemCreate, AllocationHandle*, std::size_t, const AllocationProperties*, unsigned long long)  \
  X(cuMemRelease, AllocationHandle)                                                                \
  X(cuMemExportToShareableHandle, void*, AllocationHandle, int, unsigned long long)                \
  X(cuMemImportFromShareableHandle, AllocationHandle*, void*, int)                                 \
  X(cuMemAddressReserve, Address*, std::size_t, std::size_t, Address, unsigned long long)          \
  X(cuMemAddressFree, Address, std::size_t)                                                        \
  X(cuMemMap, Address, std::size_t, std::size_t, AllocationHandle, unsigned long long)             \
  X(cuMemUnmap, Address, std::size_t)                                                              \
  X(cuMemSetAccess, Address, std::size_t, const AccessGrant*, std::size_t)                         \
  X(cuMemcpyHtoDAsync_v2, Address, const void*, std::size_t, StreamHandle)                         \
  X(cuMemcpyDtoHAsync_v2, void*, Address, std::size_t, StreamHandle)                               \
  X(cuMemcpyDtoDAsync_v2, Address, Address, std::size_t, StreamHandle)                             \
  X(cuMemsetD8Async, Address, unsigned char, std::size_t, StreamHandle)                            \
  X(cuModuleLoadDataEx, ModuleHandle*, const void*, unsigned, JitOption*, void**)                  \
  X(cuModuleUnload, ModuleHandle)                                                                  \
  X(cuModuleGetFunction, FunctionHandle*, ModuleHandle, const char*)                               \
  X(cuFuncLoad, FunctionHandle)                                                                    \
  X(cuFuncGetParamInfo, FunctionHandle, std::size_t, std::size_t*, std::size_t*)                   \
  X(cuFuncGetAttribute, int*, FunctionAttribute, FunctionHandle)                                   \
  X(cuFuncSetAttribute, FunctionHandle, FunctionAttribute, int)                                    \
  X(cuLaunchKernel, FunctionHandle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,    \
    unsigned, StreamHandle, void**, void**)                                                        \
  X(cuStreamCreate, StreamHandle*, unsigned)                                                       \
  X(cuStreamSynchronize, StreamHandle)                                                             \
  X(cuEventCreate, EventHandle*, unsigned)                                                         \
  X(cuEventRecord, EventHandle, StreamHandle)                                                      \
  X(cuEventQuery, EventHandle)                                                                     \
  X(cuEventElapsedTime, float*, EventHandle, EventHandle)                                          \
  X(cuGraphCreate, GraphHandle*, unsigned)                                                         \
  X(cuGraphDestroy, GraphHandle)                                                                   \
  X(cuGraphAddKernelNode_v2, NodeHandle*, GraphHandle, const NodeHandle*, std::size_t,             \
    const KernelNode*)                                                                             \
  X(cuGraphInstantiateWithFlags, GraphExecHandle*, GraphHandle, unsigned long long)                \
  X(cuGraphExecKernelNodeSetParams_v2, GraphExecHandle, NodeHandle, const KernelNode*)             \
  X(cuGraphExecDestroy, GraphExecHandle)                                                           \
  X(cuGraphLaunch, GraphExecHandle, StreamHandle)
// clang-format on
