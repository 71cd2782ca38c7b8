// Initialisation, devices and contexts.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "tests/cpp/device_agent/cuda/double/driver.h"

namespace stoker::cuda {
namespace {

struct Process {
  std::mutex mutex;
  std::condition_variable changed;
  pid_t initialised_by = 0;
  std::vector<int> visible;
  std::map<int, OpaqueContext*> contexts;
};

/// Never destroyed, since streams' threads outlive `main`.
Process& process() {
  static auto* const state = new Process;
  return *state;
}

thread_local std::array<OpaqueContext*, 8> context_stack;
thread_local std::size_t context_depth = 0;

std::string variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

std::string control_file(const char* name) {
  const std::string folder = variable("CUDA_DOUBLE_FOLDER", "");
  return folder.empty() ? "" : folder + "/" + name;
}

Outcome describe(Outcome outcome, std::size_t column, const char** text) {
  using enum Outcome;
  static const std::map<Outcome, std::array<const char*, 2>> kTexts{
      {kInvalidValue, {"CUDA_ERROR_INVALID_VALUE", "invalid argument"}},
      {kOutOfMemory, {"CUDA_ERROR_OUT_OF_MEMORY", "out of memory"}},
      {kNoDevice, {"CUDA_ERROR_NO_DEVICE", "no device is visible"}},
      {kInvalidDevice, {"CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"}},
      {kInvalidImage, {"CUDA_ERROR_INVALID_IMAGE", "the image is invalid"}},
      {kNoBinaryForGpu, {"CUDA_ERROR_NO_BINARY_FOR_GPU", "the image is for another device"}},
      {kUnsupportedPtxVersion, {"CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "the PTX is too new"}},
      {kIllegalAddress, {"CUDA_ERROR_ILLEGAL_ADDRESS", "an illegal memory access"}},
      {kAssert, {"CUDA_ERROR_ASSERT", "device-side assert triggered"}},
      {kLaunchFailed, {"CUDA_ERROR_LAUNCH_FAILED", "the launch failed"}},
      {kUnknown, {"CUDA_ERROR_UNKNOWN", "unknown error"}}};
  const auto found = kTexts.find(outcome);
  *text = found != kTexts.end() ? found->second.at(column) : nullptr;
  return *text != nullptr ? kSuccess : kInvalidValue;
}

}  // namespace

void misuse(const char* rule) {
  std::fprintf(stderr, "the CUDA driver was misused: %s\n", rule);
  std::abort();
}

Call::Call() : lock_(process().mutex) {
  require(process().initialised_by == ::getpid(), "cuInit comes first, and not in a parent");
}

OpaqueContext& Call::context() const {
  require(context_depth > 0, "this call needs a current context");
  return *context_stack.at(context_depth - 1);
}

OpaqueStream& Call::stream(StreamHandle handle) const {
  OpaqueStream& found = handle == nullptr || handle == legacy_stream()
                            ? *context().streams.front()
                            : Handles<OpaqueStream>::at(handle);
  require(found.context == &context(), "a stream must be the current context's");
  return found;
}

void Call::wait(const std::function<bool()>& condition) {
  process().changed.wait(lock_, condition);
}

void announce() { process().changed.notify_all(); }

int gpu_of(DeviceId device) {
  require(device >= 0 && device < std::ssize(process().visible), "a device must exist");
  return process().visible[device];
}

int driver_version() { return std::stoi(variable("CUDA_DOUBLE_VERSION", "13090")); }

bool is_lost() { return ::access(control_file("lost").c_str(), F_OK) == 0; }

void block_while_stuck() {
  const std::string file = control_file("stuck");
  if (::access(file.c_str(), F_OK) == 0) {
    record_call("stuck");
  }
  while (::access(file.c_str(), F_OK) == 0) {
    ::usleep(10'000);
  }
}

void record_call(const char* name) {
  std::ofstream(control_file("calls"), std::ios::app) << name << '\n';
}

Outcome cuDriverGetVersion(int* version) {
  *version = driver_version();
  return Outcome::kSuccess;
}

Outcome cuGetErrorName(Outcome outcome, const char** name) { return describe(outcome, 0, name); }

Outcome cuGetErrorString(Outcome outcome, const char** text) { return describe(outcome, 1, text); }

Outcome cuInit(unsigned flags) {
  require(flags == 0, "cuInit takes no flags");
  const std::scoped_lock lock(process().mutex);
  if (process().initialised_by == 0) {
    std::istringstream list(variable("CUDA_VISIBLE_DEVICES", "0,1,2"));
    for (int gpu = 0; list >> gpu && gpu >= 0 && gpu < std::ssize(kCapabilities); list.ignore()) {
      process().visible.push_back(gpu);
    }
    if (process().visible.empty()) {
      return Outcome::kNoDevice;
    }
    process().initialised_by = ::getpid();
  }
  return Outcome::kSuccess;
}

/// NVRTC asks for one wherever it finds a driver, and crashes if it cannot even ask.
Outcome cuGetExportTable(const void** /*table*/, const void* /*id*/) {
  return Outcome::kInvalidValue;
}

Outcome cuDeviceGetCount(int* count) {
  const Call call;
  *count = static_cast<int>(process().visible.size());
  return Outcome::kSuccess;
}

Outcome cuDeviceGet(DeviceId* device, int ordinal) {
  const Call call;
  *device = ordinal;
  return ordinal >= 0 && ordinal < std::ssize(process().visible) ? Outcome::kSuccess
                                                                 : Outcome::kInvalidDevice;
}

Outcome cuDeviceGetName(char* name, int length, DeviceId device) {
  const Call call;
  std::snprintf(name, length, "Driver double %d", gpu_of(device));
  return Outcome::kSuccess;
}

Outcome cuDeviceGetUuid_v2(Uuid* uuid, DeviceId device) {
  const Call call;
  for (std::size_t i = 0; i < uuid->size(); ++i) {
    (*uuid)[i] = static_cast<uint8_t>(0xA0 + 0x10 * gpu_of(device) + i);
  }
  return Outcome::kSuccess;
}

Outcome cuDeviceTotalMem_v2(std::size_t* bytes, DeviceId device) {
  const Call call;
  gpu_of(device);
  *bytes = kMemoryBytes;
  return Outcome::kSuccess;
}

Outcome cuDeviceGetAttribute(int* value, DeviceAttribute attribute, DeviceId device) {
  using Is = DeviceAttribute;
  const Call call;
  const int capability = kCapabilities.at(gpu_of(device));
  const int shares = std::stoi(variable("CUDA_DOUBLE_SHARES", "1"));
  const std::map<DeviceAttribute, int> values{
      {Is::kMaxBlockThreads, kMaxBlockThreads},
      {Is::kMaxBlockX, kMaxBlock[0]},
      {Is::kMaxBlockY, kMaxBlock[1]},
      {Is::kMaxBlockZ, kMaxBlock[2]},
      {Is::kMaxGridX, kMaxGrid[0]},
      {Is::kMaxGridY, kMaxGrid[1]},
      {Is::kMaxGridZ, kMaxGrid[2]},
      {Is::kMultiprocessors, 4},
      {Is::kComputeMode, kComputeModeDefault},
      {Is::kCapabilityMajor, capability / 10},
      {Is::kCapabilityMinor, capability % 10},
      {Is::kMaxSharedBytesOptIn, kOptInSharedBytes},
      {Is::kIsUnderMps, std::stoi(variable("CUDA_DOUBLE_MPS", "0"))},
      {Is::kHasVirtualMemory, 1},
      {Is::kHasDescriptorHandles, shares}};
  require(values.contains(attribute), "the double knows only the attributes that Stoker reads");
  *value = values.at(attribute);
  return Outcome::kSuccess;
}

Outcome cuDevicePrimaryCtxRetain(ContextHandle* handle, DeviceId device) {
  const Call call;
  if (is_lost()) {
    return Outcome::kUnknown;
  }
  OpaqueContext*& context = process().contexts[gpu_of(device)];
  if (context == nullptr) {
    context = Handles<OpaqueContext>::make({gpu_of(device)});
    context->streams.push_back(Handles<OpaqueStream>::make({context}));
  }
  *handle = context;
  return Outcome::kSuccess;
}

Outcome cuCtxPushCurrent_v2(ContextHandle context) {
  const Call call;
  require(context_depth < context_stack.size(), "a context that is pushed must be popped");
  context_stack.at(context_depth++) = &Handles<OpaqueContext>::at(context);
  return Outcome::kSuccess;
}

Outcome cuCtxPopCurrent_v2(ContextHandle* context) {
  const Call call;
  *context = &call.context();
  --context_depth;
  return Outcome::kSuccess;
}

Outcome cuCtxSynchronize() {
  Call call;
  return synchronize(call, call.context());
}

}  // namespace stoker::cuda
