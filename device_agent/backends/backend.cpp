#include "device_agent/backends/backend.h"

#include <dlfcn.h>

#include <cstring>

namespace stoker::agent {
namespace {

/// The size of `StokerBackend` in version 1.0 of the ABI. No valid plug-in's table is smaller.
constexpr std::size_t kOldestTableSize =
    offsetof(StokerBackend, launch_graph) + sizeof(StokerBackend::launch_graph);

bool is_complete(const StokerBackend& b) {
  return b.struct_size >= kOldestTableSize && b.name && b.count_devices && b.describe_device &&
         b.allocate && b.open_device && b.import_memory && b.release_memory && b.write_memory &&
         b.read_memory && b.load_kernel && b.unload_kernel && b.create_stream && b.launch &&
         b.poll_stream;
}

Code code_of(StokerStatus status) {
  switch (status) {
    case STOKER_INVALID_ARGUMENT:
      return Code::kInvalidArgument;
    case STOKER_OUT_OF_MEMORY:
      return Code::kOutOfMemory;
    case STOKER_KERNEL_FAULT:
      return Code::kKernelFault;
    case STOKER_DEVICE_LOST:
      return Code::kDeviceLost;
    default:
      return Code::kUnavailable;
  }
}

}  // namespace

Result<const StokerBackend*> load_backend(const std::string& source) {
  if (source == "cpu") {
    return cpu_backend();
  }
  if (source == "cuda") {
    return cuda_backend();
  }
  void* library = ::dlopen(source.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? ::dlsym(library, "stoker_backend") : nullptr;
  if (entry == nullptr) {
    return fail(Code::kInvalidArgument, "cannot load the plug-in {}: {}", source, ::dlerror());
  }
  const StokerBackend* backend = reinterpret_cast<decltype(&stoker_backend)>(entry)();
  if (backend != nullptr && backend->abi_major != STOKER_ABI_MAJOR) {
    return fail(Code::kUnsupported,
                "the plug-in {} was built for back-end ABI {}.{}, and this agent has {}.{}; "
                "rebuild it against this release's stoker/backend.h",
                source, backend->abi_major, backend->abi_minor, STOKER_ABI_MAJOR, STOKER_ABI_MINOR);
  }
  if (backend == nullptr || !is_complete(*backend)) {
    return fail(Code::kUnsupported, "the plug-in {} leaves out part of its StokerBackend", source);
  }
  return backend;
}

Status to_status(StokerStatus status, const StokerError& error) {
  if (status == STOKER_OK) {
    return {};
  }
  return Error{code_of(status), {error.message, ::strnlen(error.message, sizeof error.message)}};
}

}  // namespace stoker::agent
