// The CUDA back end's function table, which adapts the classes in cuda/ to the C ABI.
#include "device_agent/backends/backend.h"
#include "device_agent/backends/cuda/devices.h"
#include "device_agent/backends/cuda/stream.h"
#include "services/contracts/device/cuda_context.h"

namespace stoker::agent {
namespace {

struct OpenDevice {
  cuda::Context context;
  /// `write_memory` and `read_memory` have this stream to themselves, so that they never wait
  /// behind a kernel.
  cuda::StreamHandle copies;
  cuda::GraphCache graphs{};
  cuda::EventClock clock{};
};

OpenDevice& self(StokerDevice* device) { return *reinterpret_cast<OpenDevice*>(device); }
cuda::Kernel& self(StokerKernel* kernel) { return *reinterpret_cast<cuda::Kernel*>(kernel); }
cuda::Stream& self(StokerStream* stream) { return *reinterpret_cast<cuda::Stream*>(stream); }

StokerStatus status_of(Code code) {
  switch (code) {
    case Code::kInvalidArgument:
      return STOKER_INVALID_ARGUMENT;
    case Code::kOutOfMemory:
      return STOKER_OUT_OF_MEMORY;
    case Code::kKernelFault:
      return STOKER_KERNEL_FAULT;
    case Code::kDeviceLost:
      return STOKER_DEVICE_LOST;
    default:
      return STOKER_UNAVAILABLE;
  }
}

/// Wraps a function that returns a `Status` as a function of the C ABI, which takes a
/// `StokerError*` as its last parameter.
template <auto kFunction>
constexpr auto kExported = []<class... Parameters>(Status (*)(Parameters...)) {
  return +[](Parameters... arguments, StokerError* error) {
    const Status status = kFunction(arguments...);
    if (!status && status.error().code == Code::kKernelFault) {
      // Any call may be the first to report a kernel's failed assertion, but the driver prints the
      // assertion's text only when the context is synchronized.
      cuda::driver().cuCtxSynchronize.unchecked();
    }
    return status ? STOKER_OK
                  : refuse(status_of(status.error().code), error, status.error().message);
  };
}(kFunction);

Result<cuda::StreamHandle> new_stream() {
  cuda::StreamHandle stream = nullptr;
  STOKER_TRY(cuda::driver().cuStreamCreate(&stream, cuda::kStreamNonBlocking));
  return stream;
}

Status count_devices(uint32_t* count) {
  STOKER_ASSIGN(*count, cuda::count_devices());
  return {};
}

Status describe_device(uint32_t ordinal, StokerDeviceInfo* info) {
  STOKER_ASSIGN(*info, cuda::describe_device(static_cast<int>(ordinal)));
  return {};
}

Status allocate(uint32_t ordinal, uint64_t size, int* fd) {
  STOKER_ASSIGN(Fd memory, cuda::allocate(static_cast<int>(ordinal), size));
  *fd = memory.release();
  return {};
}

Status open_device(uint32_t ordinal, StokerDevice** device) {
  STOKER_ASSIGN(const auto context, cuda::Context::retain(static_cast<int>(ordinal)));
  STOKER_TRY(context.adopt());
  STOKER_ASSIGN(const auto copies, new_stream());
  *device = reinterpret_cast<StokerDevice*>(new OpenDevice{context, copies});
  return {};
}

Status import_memory(StokerDevice* device, int fd, uint64_t size, int read_only,
                     StokerMemory** memory, uint64_t* address) {
  const cuda::Access access = read_only != 0 ? cuda::Access::kRead : cuda::Access::kReadWrite;
  STOKER_ASSIGN(auto mapped, cuda::MappedMemory::map(self(device).context, fd, size, access));
  *address = mapped->address();
  *memory = reinterpret_cast<StokerMemory*>(mapped.release());
  return {};
}

void release_memory(StokerDevice* /*device*/, StokerMemory* memory) {
  delete reinterpret_cast<cuda::MappedMemory*>(memory);
}

Status write_memory(StokerDevice* device, uint64_t address, const void* from, uint64_t size) {
  return self(device).context.upload(address, from, size, self(device).copies);
}

Status read_memory(StokerDevice* device, uint64_t address, void* to, uint64_t size) {
  return self(device).context.download(to, address, size, self(device).copies);
}

Status load_kernel(StokerDevice* device, const StokerKernelSource* source, StokerKernel** kernel) {
  const cuda::Context& context = self(device).context;
  STOKER_ASSIGN(auto loaded,
                context.enter([&] { return cuda::Kernel::load(context.device(), *source); }));
  *kernel = reinterpret_cast<StokerKernel*>(loaded.release());
  return {};
}

void unload_kernel(StokerDevice* device, StokerKernel* kernel) {
  std::ignore = self(device).context.enter([&] {
    self(device).graphs.forget(self(kernel));
    delete &self(kernel);
    return Status();
  });
}

void describe_kernel(StokerKernel* kernel, StokerKernelLimits* limits) {
  *limits = self(kernel).limits();
}

Status create_stream(StokerDevice* device, StokerStream** stream) {
  STOKER_TRY(self(device).context.adopt());
  STOKER_ASSIGN(const auto handle, new_stream());
  *stream = reinterpret_cast<StokerStream*>(
      new cuda::Stream(handle, self(device).graphs, self(device).clock));
  return {};
}

Status launch(StokerStream* stream, StokerKernel* kernel, const StokerLaunch* launch) {
  return self(stream).launch(self(kernel), *launch);
}

Status launch_graph(StokerStream* stream, const StokerGraph* graph) {
  return self(stream).launch(*graph);
}

Status mark_time(StokerStream* stream, int64_t* nanoseconds) {
  return self(stream).mark_time(nanoseconds);
}

Status poll_stream(StokerStream* stream, uint32_t* unfinished) {
  STOKER_ASSIGN(*unfinished, self(stream).poll());
  return {};
}

}  // namespace

const StokerBackend* cuda_backend() {
  static constexpr StokerBackend kBackend{.struct_size = sizeof(StokerBackend),
                                          .abi_major = STOKER_ABI_MAJOR,
                                          .abi_minor = STOKER_ABI_MINOR,
                                          .name = "cuda",
                                          .flags = STOKER_BACKEND_HAS_DRIVER,
                                          .count_devices = kExported<count_devices>,
                                          .describe_device = kExported<describe_device>,
                                          .allocate = kExported<allocate>,
                                          .open_device = kExported<open_device>,
                                          .import_memory = kExported<import_memory>,
                                          .release_memory = release_memory,
                                          .write_memory = kExported<write_memory>,
                                          .read_memory = kExported<read_memory>,
                                          .load_kernel = kExported<load_kernel>,
                                          .unload_kernel = unload_kernel,
                                          .create_stream = kExported<create_stream>,
                                          .launch = kExported<launch>,
                                          .poll_stream = kExported<poll_stream>,
                                          .describe_kernel = describe_kernel,
                                          .mark_time = kExported<mark_time>,
                                          .launch_graph = kExported<launch_graph>};
  return &kBackend;
}

}  // namespace stoker::agent
