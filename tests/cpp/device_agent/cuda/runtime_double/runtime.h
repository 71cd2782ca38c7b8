#pragma once

// A stand-in for the CUDA runtime, 12 or 13. Preloaded, it lets unchanged PyTorch see two GPUs, and
// use its own allocators, streams, events, graphs and copies on them. It proves order, placement
// and the calls made, never numerics or speed. support/cuda_runtime/ is its Python side.
//
// - A stream's work does not start until something waits for it, and then runs on the thread that
//   waits. So a missing wait gives stale bytes every time.
// - The host cannot follow a device pointer. Only copies and host functions reach that memory.
// - A launched kernel is counted, and does nothing.
// - As on a GPU, a copy may not run over the edge of a pinned range, an error stays with its thread
//   until it is read, and a wait or an allocation during a graph's capture spoils the capture.
//
// If CUDA_RUNTIME_DOUBLE_LOG names a file, each call adds a line to it: the process and the name.

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace stoker::runtime_double {

inline constexpr int kDevices = 2;
inline constexpr std::size_t kDeviceBytes = std::size_t{32} << 30U;

/// The values of `cudaError_t`.
enum Error : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidDevice = 101,
  kNotReady = 600,
  kAlreadyRegistered = 712,
  kNotRegistered = 713,
  kNotAllowedInCapture = 900,
  kCaptureSpoiled = 901,
};

struct Stream;

/// The point at which a stream has finished its first `position` pieces of work.
struct Mark {
  Stream* stream = nullptr;
  uint64_t position = 0;
};

struct Work {
  /// Called without the lock.
  std::function<void()> run{};
  Mark after{};
};

struct Graph {
  std::vector<Work> work{};
  bool is_global = false;
  bool is_spoiled = false;
};

struct Stream {
  int device = 0;
  std::deque<Work> queue{};
  uint64_t submitted = 0;
  uint64_t finished = 0;
  bool is_running = false;
  /// Where work goes instead of `queue`, during a capture.
  Graph* capture = nullptr;
};

/// One call of the runtime. It counts the call, and holds the one lock.
class Call {
 public:
  /// A null `name` is for the calls by which a test controls the double, which are not counted.
  explicit Call(const char* name);

  std::unique_lock<std::mutex> lock;
};

// calls.cpp

void count(const std::string& name, int64_t amount = 1);
/// Raises the count to `amount`, if it is lower.
void count_most(const std::string& name, int64_t amount);
/// Whether the test has asked for this call to fail.
bool is_refused(const char* name);
/// Makes it the thread's last error, and returns it.
Error fail(Error error);

// devices.cpp

/// The thread's device, which has a context from now on.
int use_device();

// streams.cpp

/// The stream of a handle, which may be one of the names of the default stream.
Stream& stream_of(Stream* handle);
void enqueue(Stream& stream, Work work);
void finish(Call& call, Stream& stream);
void finish_device(Call& call, int device);

// graphs.cpp

/// Whether a capture forbids this thread to wait or to allocate. If so, it is now spoiled.
bool spoils_capture();

}  // namespace stoker::runtime_double
