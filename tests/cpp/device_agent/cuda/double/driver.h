#pragma once

// A stand-in for libcuda.so.1, which the product loads as it would the real one. It proves
// protocol, never numerics or speed, and is stricter than the driver:
//
// - A call that breaks a rule of cuda.h aborts the process, so no error can be ignored.
// - A stream's work does not start until something waits for it or asks about it.
// - The host cannot follow a device pointer, nor map an exported descriptor to any purpose.
// - Loading or unloading a module waits for every stream.
// - What a kernel prints comes out only at a launch or a synchronization, and a failed assertion
//   only at the latter.
// - A kernel's parameters and limits are read from its real cubin or PTX. What then runs is the
//   same source as built for the host (twins.cpp), and its bad access is a sticky error.
//
// It reads CUDA_VISIBLE_DEVICES (ordinals), CUDA_DOUBLE_VERSION (as 12040), CUDA_DOUBLE_SHARES (0
// for a driver with no descriptors), CUDA_DOUBLE_MPS (1 for a GPU under MPS) and
// CUDA_DOUBLE_FOLDER. A file named "lost" in that folder takes the GPUs off the bus, one named
// "stuck" blocks allocations, and "calls" lists those, and the calls for graphs and pinning.

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "services/contracts/device/cuda_api.h"

namespace stoker::cuda {

#define DECLARE(symbol, ...) \
  extern "C" __attribute__((visibility("default"))) Outcome symbol(__VA_ARGS__);
STOKER_CUDA_FUNCTIONS(DECLARE)
// For tests that play another library in the client's process.
DECLARE(cuGetExportTable, const void**, const void*)
DECLARE(cuMemAlloc_v2, Address*, std::size_t)
DECLARE(cuMemHostRegister_v2, void*, std::size_t, unsigned)
DECLARE(cuMemHostUnregister, void*)
DECLARE(cuStreamWaitEvent, StreamHandle, EventHandle, unsigned)
#undef DECLARE

/// The last is newer than any NVRTC.
inline constexpr std::array kCapabilities{90, 80, 990};
inline constexpr std::size_t kGranularity = std::size_t{2} << 20U;
inline constexpr std::size_t kMemoryBytes = std::size_t{2} << 30U;
inline constexpr int kMaxBlockThreads = 1024;
inline constexpr std::array<unsigned, 3> kMaxBlock{1024, 1024, 64};
inline constexpr std::array<unsigned, 3> kMaxGrid{0x7FFFFFFF, 65535, 65535};
inline constexpr int kDefaultSharedBytes = 48 * 1024;
inline constexpr int kOptInSharedBytes = 163 * 1024;

[[noreturn]] void misuse(const char* rule);
inline void require(bool kept, const char* rule) {
  if (!kept) {
    misuse(rule);
  }
}

struct Work {
  /// Called without the lock. A failure sticks to the context.
  std::function<Outcome()> run;
  std::vector<Address> touches{};
};

struct OpaqueStream {
  OpaqueContext* context = nullptr;
  std::deque<Work> queue{};
  uint64_t submitted = 0;
  uint64_t released = 0;
  uint64_t completed = 0;
  bool has_worker = false;
};

struct OpaqueContext {
  /// An index into `kCapabilities`, whatever this process's ordinal for it.
  int gpu = 0;
  Outcome sticky = Outcome::kSuccess;
  /// The legacy stream comes first.
  std::vector<OpaqueStream*> streams{};
};

struct Twin {
  std::vector<std::size_t> sizes;
  /// Runs one thread.
  std::function<void(const std::vector<uint64_t>&)> run;
};

struct OpaqueFunction {
  OpaqueContext* context = nullptr;
  std::string name{};
  std::vector<std::size_t> sizes{};
  int max_threads = kMaxBlockThreads;
  int static_shared = 0;
  int max_dynamic_shared = 0;
  bool loaded = false;
  /// Nodes of graphs that have not been destroyed.
  int nodes = 0;
};

/// Holds the one lock, in a process that has called `cuInit`.
class Call {
 public:
  Call();

  /// The thread's current context, which it must have.
  OpaqueContext& context() const;
  /// Must be the current context's.
  OpaqueStream& stream(StreamHandle handle) const;
  void wait(const std::function<bool()>& condition);

 private:
  std::unique_lock<std::mutex> lock_;
};

/// Ends every `Call::wait` whose condition has come to hold.
void announce();
/// For a device of this process.
int gpu_of(DeviceId device);
int driver_version();
bool is_lost();
void block_while_stuck();
void record_call(const char* name);

/// The live objects of a kind. None is ever freed, so a stale handle is never mistaken for a new.
template <class Object>
class Handles {
 public:
  static Object* make(Object object) {
    return *self().live_.insert(&self().all_.emplace_back(std::move(object))).first;
  }
  static Object& at(Object* handle) {
    require(self().live_.contains(handle), "a handle must be alive, and of the right kind");
    return *handle;
  }
  static void destroy(Object* handle) { self().live_.erase(&at(handle)); }

 private:
  static Handles& self() {
    static auto* const handles = new Handles;
    return *handles;
  }

  std::deque<Object> all_;
  std::set<Object*> live_;
};

// streams.cpp

/// Queues it, unless the context has failed.
Outcome enqueue(OpaqueStream& stream, Work work);
Outcome synchronize(Call& call, OpaqueContext& context);

// memory.cpp

/// Where a kernel's twin finds the memory at that address. Anything else faults.
void* host_pointer(Address address);

// modules.cpp

/// Checks a launch, and copies its arguments.
Outcome prepare_launch(const Call& call, const KernelNode& node, Work& work);

// twins.cpp

/// Null if the kernel has none.
const Twin* find_twin(const std::string& name);
/// Writes out what kernels have printed.
void flush_prints();
void flush_assertions();
Outcome run_twin(const Twin& twin, const KernelNode& shape, const std::vector<uint64_t>& arguments);

}  // namespace stoker::cuda
