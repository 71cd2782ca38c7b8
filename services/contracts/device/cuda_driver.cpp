#include "services/contracts/device/cuda_driver.h"

#include <dlfcn.h>

#include <mutex>

namespace stoker::cuda {
namespace {

constinit Driver loaded;

Code code_of(Outcome outcome) {
  switch (outcome) {
    case Outcome::kOutOfMemory:
      return Code::kOutOfMemory;
    case Outcome::kInvalidValue:
    case Outcome::kInvalidImage:
    case Outcome::kNoBinaryForGpu:
    case Outcome::kInvalidPtx:
    case Outcome::kJitCompilerNotFound:
    case Outcome::kUnsupportedPtxVersion:
    case Outcome::kJitDisabled:
    case Outcome::kInvalidSource:
    case Outcome::kSymbolNotFound:
    case Outcome::kNotFound:
    case Outcome::kLaunchOutOfResources:
    case Outcome::kInvalidClusterSize:
      return Code::kInvalidArgument;
    case Outcome::kContained:
    case Outcome::kIllegalAddress:
    case Outcome::kLaunchTimeout:
    case Outcome::kAssert:
    case Outcome::kHardwareStackError:
    case Outcome::kIllegalInstruction:
    case Outcome::kMisalignedAddress:
    case Outcome::kInvalidAddressSpace:
    case Outcome::kInvalidPc:
    case Outcome::kLaunchFailed:
    case Outcome::kTensorMemoryLeak:
      return Code::kKernelFault;
    default:
      return Code::kDeviceLost;
  }
}

template <class Signature>
Status find(void* library, Function<Signature>& function) {
  function.unchecked = reinterpret_cast<Signature*>(::dlsym(library, function.name));
  if (function.unchecked == nullptr) {
    return fail(Code::kUnavailable,
                "the NVIDIA driver has no {}; upgrade it to one for CUDA {} or newer",
                function.name, version_name(kOldestDriver));
  }
  return {};
}

Status initialise() {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return fail(Code::kUnavailable, "no NVIDIA driver was found ({})", ::dlerror());
  }
#define STOKER_FIND(symbol, ...) STOKER_TRY(find(library, loaded.symbol));
  STOKER_CUDA_FUNCTIONS(STOKER_FIND)
#undef STOKER_FIND
  if (const Status started = loaded.cuInit(0); !started) {
    return fail(Code::kUnavailable, "the NVIDIA driver cannot be used: {}",
                started.error().message);
  }
  return loaded.cuDriverGetVersion(&loaded.version);
}

}  // namespace

Status check(Outcome outcome, const char* function) {
  if (outcome == Outcome::kSuccess) {
    return {};
  }
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (loaded.cuGetErrorName.unchecked(outcome, &name) != Outcome::kSuccess ||
      loaded.cuGetErrorString.unchecked(outcome, &meaning) != Outcome::kSuccess) {
    return fail(code_of(outcome), "CUDA error {} from {}", static_cast<int>(outcome), function);
  }
  return fail(code_of(outcome), "{} ({} from {})", meaning, name, function);
}

Status load_driver() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  return loaded.version != 0 ? Status() : initialise();
}

const Driver& driver() { return loaded; }

std::string version_name(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace stoker::cuda
