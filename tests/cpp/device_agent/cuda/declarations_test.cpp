// Holds Stoker's declarations of the driver API against the toolkit's, where there is one.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include "services/contracts/device/cuda_api.h"

#ifndef TOOLKIT_STUB
TEST(CudaDeclarations, AreTheToolkits) { GTEST_SKIP() << "needs the CUDA 13 toolkit"; }
#else
#include <cuda.h>

#include <string>
#include <type_traits>

namespace stoker::cuda {
namespace {

/// The toolkit's type for one of ours.
template <class Ours>
struct Theirs : std::type_identity<Ours> {};
template <class Ours>
using TheirType = typename Theirs<Ours>::type;
template <class Ours>
struct Theirs<Ours*> : std::type_identity<TheirType<Ours>*> {};
template <class Ours>
struct Theirs<const Ours> : std::type_identity<const TheirType<Ours> > {};

#define CORRESPONDS(ours, theirs)                      \
  template <>                                          \
  struct Theirs<ours> : std::type_identity<theirs> {}; \
  static_assert(sizeof(ours) == sizeof(theirs) && alignof(ours) == alignof(theirs))
CORRESPONDS(Outcome, CUresult);
CORRESPONDS(DeviceAttribute, CUdevice_attribute);
CORRESPONDS(FunctionAttribute, CUfunction_attribute);
CORRESPONDS(JitOption, CUjit_option);
CORRESPONDS(ContextHandle, CUcontext);
CORRESPONDS(ModuleHandle, CUmodule);
CORRESPONDS(FunctionHandle, CUfunction);
CORRESPONDS(StreamHandle, CUstream);
CORRESPONDS(EventHandle, CUevent);
CORRESPONDS(GraphHandle, CUgraph);
CORRESPONDS(NodeHandle, CUgraphNode);
CORRESPONDS(GraphExecHandle, CUgraphExec);
CORRESPONDS(Uuid, CUuuid);
CORRESPONDS(AllocationProperties, CUmemAllocationProp);
CORRESPONDS(AccessGrant, CUmemAccessDesc);
CORRESPONDS(KernelNode, CUDA_KERNEL_NODE_PARAMS);

/// Enums of which Stoker uses one value are plain integers.
template <class Ours, class Their>
constexpr bool kSame = std::is_same_v<TheirType<Ours>, Their> ||
                       (std::is_same_v<Ours, int> && std::is_enum_v<Their> && sizeof(Their) == 4);

template <class... Ours, class... Their>
constexpr bool agree(Outcome (* /*ours*/)(Ours...), CUresult (* /*theirs*/)(Their...)) {
  return (kSame<Ours, Their> && ...);
}

#define SAME_FUNCTION(symbol, ...)                                                            \
  static_assert(agree(static_cast<Outcome (*)(__VA_ARGS__)>(nullptr), decltype(&::symbol){}), \
                #symbol);
STOKER_CUDA_FUNCTIONS(SAME_FUNCTION)

#define SAME_PLACE(ours, member, their_member) \
  static_assert(offsetof(ours, member) == offsetof(TheirType<ours>, their_member))
SAME_PLACE(AllocationProperties, type, type);
SAME_PLACE(AllocationProperties, handle_types, requestedHandleTypes);
SAME_PLACE(AllocationProperties, location.type, location.type);
SAME_PLACE(AllocationProperties, location.id, location.id);
SAME_PLACE(AllocationProperties, windows_metadata, win32HandleMetaData);
SAME_PLACE(AllocationProperties, flags, allocFlags);
SAME_PLACE(AccessGrant, location, location);
SAME_PLACE(AccessGrant, access, flags);
SAME_PLACE(KernelNode, function, func);
SAME_PLACE(KernelNode, grid, gridDimX);
SAME_PLACE(KernelNode, block, blockDimX);
SAME_PLACE(KernelNode, shared_bytes, sharedMemBytes);
SAME_PLACE(KernelNode, parameters, kernelParams);
SAME_PLACE(KernelNode, extra, extra);
SAME_PLACE(KernelNode, library_kernel, kern);
SAME_PLACE(KernelNode, context, ctx);

#define SAME(ours, theirs) static_assert(static_cast<long>(ours) == static_cast<long>(theirs))
SAME(Outcome::kSuccess, CUDA_SUCCESS);
SAME(Outcome::kInvalidValue, CUDA_ERROR_INVALID_VALUE);
SAME(Outcome::kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
SAME(Outcome::kNoDevice, CUDA_ERROR_NO_DEVICE);
SAME(Outcome::kInvalidDevice, CUDA_ERROR_INVALID_DEVICE);
SAME(Outcome::kInvalidImage, CUDA_ERROR_INVALID_IMAGE);
SAME(Outcome::kNoBinaryForGpu, CUDA_ERROR_NO_BINARY_FOR_GPU);
SAME(Outcome::kInvalidPtx, CUDA_ERROR_INVALID_PTX);
SAME(Outcome::kJitCompilerNotFound, CUDA_ERROR_JIT_COMPILER_NOT_FOUND);
SAME(Outcome::kUnsupportedPtxVersion, CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
SAME(Outcome::kJitDisabled, CUDA_ERROR_JIT_COMPILATION_DISABLED);
SAME(Outcome::kContained, CUDA_ERROR_CONTAINED);
SAME(Outcome::kInvalidSource, CUDA_ERROR_INVALID_SOURCE);
SAME(Outcome::kSymbolNotFound, CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND);
SAME(Outcome::kNotFound, CUDA_ERROR_NOT_FOUND);
SAME(Outcome::kNotReady, CUDA_ERROR_NOT_READY);
SAME(Outcome::kIllegalAddress, CUDA_ERROR_ILLEGAL_ADDRESS);
SAME(Outcome::kLaunchOutOfResources, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
SAME(Outcome::kLaunchTimeout, CUDA_ERROR_LAUNCH_TIMEOUT);
SAME(Outcome::kAssert, CUDA_ERROR_ASSERT);
SAME(Outcome::kHardwareStackError, CUDA_ERROR_HARDWARE_STACK_ERROR);
SAME(Outcome::kIllegalInstruction, CUDA_ERROR_ILLEGAL_INSTRUCTION);
SAME(Outcome::kMisalignedAddress, CUDA_ERROR_MISALIGNED_ADDRESS);
SAME(Outcome::kInvalidAddressSpace, CUDA_ERROR_INVALID_ADDRESS_SPACE);
SAME(Outcome::kInvalidPc, CUDA_ERROR_INVALID_PC);
SAME(Outcome::kLaunchFailed, CUDA_ERROR_LAUNCH_FAILED);
SAME(Outcome::kTensorMemoryLeak, CUDA_ERROR_TENSOR_MEMORY_LEAK);
SAME(Outcome::kInvalidClusterSize, CUDA_ERROR_INVALID_CLUSTER_SIZE);
SAME(Outcome::kUnknown, CUDA_ERROR_UNKNOWN);
SAME(DeviceAttribute::kMaxBlockThreads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
SAME(DeviceAttribute::kMaxBlockX, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X);
SAME(DeviceAttribute::kMaxBlockY, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y);
SAME(DeviceAttribute::kMaxBlockZ, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z);
SAME(DeviceAttribute::kMaxGridX, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X);
SAME(DeviceAttribute::kMaxGridY, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y);
SAME(DeviceAttribute::kMaxGridZ, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z);
SAME(DeviceAttribute::kMultiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
SAME(DeviceAttribute::kIsUnderMps, CU_DEVICE_ATTRIBUTE_MPS_ENABLED);
SAME(DeviceAttribute::kComputeMode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE);
SAME(DeviceAttribute::kCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
SAME(DeviceAttribute::kCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
SAME(DeviceAttribute::kMaxSharedBytesOptIn, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
SAME(DeviceAttribute::kHasVirtualMemory, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
SAME(DeviceAttribute::kHasDescriptorHandles,
     CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
SAME(FunctionAttribute::kMaxBlockThreads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
SAME(FunctionAttribute::kStaticSharedBytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
SAME(FunctionAttribute::kMaxDynamicSharedBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
SAME(JitOption::kErrorLog, CU_JIT_ERROR_LOG_BUFFER);
SAME(JitOption::kErrorLogSize, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES);
SAME(Access::kRead, CU_MEM_ACCESS_FLAGS_PROT_READ);
SAME(Access::kReadWrite, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
SAME(kComputeModeDefault, CU_COMPUTEMODE_DEFAULT);
SAME(kHandleIsDescriptor, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
SAME(kLocationIsDevice, CU_MEM_LOCATION_TYPE_DEVICE);
SAME(kAllocationIsPinned, CU_MEM_ALLOCATION_TYPE_PINNED);
SAME(kMinimumGranularity, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
SAME(kStreamNonBlocking, CU_STREAM_NON_BLOCKING);
SAME(kEventTimed, CU_EVENT_DEFAULT);
SAME(kEventUntimed, CU_EVENT_DISABLE_TIMING);

#define TEXT(words) #words

TEST(CudaDeclarations, AreTheToolkits) {
  EXPECT_EQ(static_cast<void*>(legacy_stream()), CU_STREAM_LEGACY);
  void* library = ::dlopen(TOOLKIT_STUB, RTLD_NOW | RTLD_LOCAL);
  ASSERT_NE(library, nullptr);
  const auto check = [&](const std::string& ours, const std::string& current) {
    EXPECT_NE(::dlsym(library, ours.c_str()), nullptr) << ours;
    // Its successor, with the same parameters, came after the oldest driver that Stoker takes.
    EXPECT_EQ(ours == "cuEventElapsedTime" ? ours + "_v2" : ours, current);
  };
#define CHECK_SYMBOL(symbol, ...) check(#symbol, TEXT(symbol));
  STOKER_CUDA_FUNCTIONS(CHECK_SYMBOL)
}

}  // namespace
}  // namespace stoker::cuda
#endif
