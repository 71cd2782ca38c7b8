// Device memory, pinned host memory, and the copies between them.

#include <sys/mman.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <map>

#include "runtime.h"

namespace stoker::runtime_double {
namespace {

/// Addresses are never used twice, so there are many more than a device has bytes.
constexpr std::size_t kAddresses = std::size_t{1024} << 30U;
constexpr std::size_t kAlignment = std::size_t{2} << 20U;

char* map_memory(std::size_t size, int protection) {
  void* start = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return start == MAP_FAILED ? nullptr : static_cast<char*>(start);
}

struct Range {
  std::size_t size = 0;
  /// For device memory, where its bytes really are.
  char* bytes = nullptr;
  int device = 0;
  /// Each queued copy of the range has a reference to this.
  std::shared_ptr<int> in_use = std::make_shared<int>();
};
using Ranges = std::map<const char*, Range>;

// NOLINTBEGIN(bugprone-throwing-static-initialization)
auto& allocated = *new Ranges;
auto& pinned = *new Ranges;
// NOLINTEND(bugprone-throwing-static-initialization)
std::array<std::size_t, kDevices> used_bytes{};

/// The first range that has any of these bytes, or null.
Ranges::value_type* overlapping(Ranges& ranges, const char* start, std::size_t size = 1) {
  auto next = ranges.upper_bound(start);
  if (next != ranges.begin() && start < std::prev(next)->first + std::prev(next)->second.size) {
    return &*std::prev(next);
  }
  return next != ranges.end() && next->first < start + size ? &*next : nullptr;
}

/// The source or the target of a copy.
struct Side {
  enum Kind { kDevice, kPinned, kPageable, kInvalid } kind = kPageable;
  char* bytes = nullptr;
  std::shared_ptr<int> in_use{};
};

Side side_at(const char* start, std::size_t size) {
  auto* on_device = overlapping(allocated, start, size);
  auto* found = on_device != nullptr ? on_device : overlapping(pinned, start, size);
  if (found == nullptr) {
    return {Side::kPageable, const_cast<char*>(start)};
  }
  const auto& [first, range] = *found;
  if (start < first || start + size > first + range.size) {
    return {Side::kInvalid};
  }
  if (on_device != nullptr) {
    return {Side::kDevice, range.bytes + (start - first)};
  }
  return {Side::kPinned, const_cast<char*>(start), range.in_use};
}

Error copy(Call& call, char* to, const char* from, std::size_t size, Stream& stream) {
  const Side target = side_at(to, size);
  const Side source = side_at(from, size);
  if (target.kind == Side::kInvalid || source.kind == Side::kInvalid) {
    return fail(kInvalidValue);
  }
  const bool is_pageable = target.kind == Side::kPageable || source.kind == Side::kPageable;
  if (target.kind != source.kind) {
    count(std::string(is_pageable ? "pageable " : "pinned ") +
          (target.kind == Side::kDevice ? "uploads" : "downloads"));
  }
  if (source.kind == Side::kPageable && target.kind == Side::kDevice) {
    // The driver takes the bytes before it returns, but they may reach the device later.
    enqueue(stream, {.run = [=, taken = std::string(from, size)] {
              std::memcpy(target.bytes, taken.data(), size);
            }});
    return kSuccess;
  }
  enqueue(stream, {.run = [=] { std::memmove(target.bytes, source.bytes, size); }});
  if (is_pageable) {
    finish(call, stream);
  }
  return kSuccess;
}

Error refusal_of(const char* name) {
  if (spoils_capture()) {
    return fail(kNotAllowedInCapture);
  }
  return is_refused(name) ? fail(kOutOfMemory) : kSuccess;
}

Error unpin(const char* start) {
  const auto found = pinned.find(start);
  if (found == pinned.end()) {
    return fail(kNotRegistered);
  }
  if (found->second.in_use.use_count() > 1) {
    std::fputs("CUDA runtime double: memory was unpinned with a copy of it still queued\n", stderr);
    std::abort();
  }
  pinned.erase(found);
  return kSuccess;
}

}  // namespace

EXPORTED Error cudaMalloc(char** start, std::size_t size) {
  const Call call(__func__);
  const int device = use_device();
  if (const Error refusal = refusal_of(__func__)) {
    return refusal;
  }
  if (size > kDeviceBytes - used_bytes.at(device)) {
    return fail(kOutOfMemory);
  }
  static char* next = map_memory(kAddresses, PROT_NONE);
  next += -reinterpret_cast<uintptr_t>(next) % kAlignment;
  allocated[*start = next] = {size, map_memory(size, PROT_READ | PROT_WRITE), device};
  next += size;
  used_bytes.at(device) += size;
  count_most("largest cudaMalloc", static_cast<int64_t>(size));
  return kSuccess;
}

EXPORTED Error cudaFree(char* start) {
  Call call(__func__);
  if (start == nullptr) {
    use_device();
    return kSuccess;
  }
  if (!allocated.contains(start)) {
    return fail(kInvalidValue);
  }
  const Range range = allocated[start];
  finish_device(call, range.device);
  munmap(range.bytes, range.size);
  used_bytes.at(range.device) -= range.size;
  allocated.erase(start);
  return kSuccess;
}

EXPORTED Error cudaMemGetInfo(std::size_t* unused, std::size_t* total) {
  const Call call(__func__);
  *total = kDeviceBytes;
  *unused = kDeviceBytes - used_bytes.at(use_device());
  return kSuccess;
}

EXPORTED Error cudaHostRegister(char* start, std::size_t size, unsigned flags) {
  const Call call(__func__);
  use_device();
  if (const Error refusal = refusal_of(__func__)) {
    return refusal;
  }
  if (size == 0 || flags > 15) {
    return fail(kInvalidValue);
  }
  if (overlapping(pinned, start, size) != nullptr) {
    return fail(kAlreadyRegistered);
  }
  pinned[start] = {size};
  count_most("largest cudaHostRegister", static_cast<int64_t>(size));
  return kSuccess;
}

EXPORTED Error cudaHostUnregister(char* start) {
  const Call call(__func__);
  use_device();
  return spoils_capture() ? fail(kNotAllowedInCapture) : unpin(start);
}

EXPORTED Error cudaHostAlloc(char** start, std::size_t size, unsigned) {
  const Call call(__func__);
  use_device();
  if (const Error refusal = refusal_of(__func__)) {
    return refusal;
  }
  pinned[*start = map_memory(size, PROT_READ | PROT_WRITE)] = {size};
  return kSuccess;
}

EXPORTED Error cudaFreeHost(char* start) {
  const Call call(__func__);
  const std::size_t size = pinned.contains(start) ? pinned[start].size : 0;
  const Error error = unpin(start);
  if (error == kSuccess) {
    munmap(start, size);
  }
  return error;
}

struct PointerAttributes {
  int type;  // 0 for pageable, 1 for pinned and 2 for device memory.
  int device;
  char* device_pointer;
  char* host_pointer;
};

EXPORTED Error cudaPointerGetAttributes(PointerAttributes* attributes, char* pointer) {
  const Call call(__func__);
  if (const auto* found = overlapping(allocated, pointer)) {
    *attributes = {2, found->second.device, pointer, nullptr};
  } else {
    *attributes = {overlapping(pinned, pointer) != nullptr ? 1 : 0, 0, nullptr, pointer};
  }
  return kSuccess;
}

EXPORTED Error cudaMemcpyAsync(char* to, const char* from, std::size_t size, int, Stream* stream) {
  Call call(__func__);
  return copy(call, to, from, size, stream_of(stream));
}

EXPORTED Error cudaMemcpyPeerAsync(char* to, int, const char* from, int, std::size_t size,
                                   Stream* stream) {
  Call call(__func__);
  return copy(call, to, from, size, stream_of(stream));
}

EXPORTED Error cudaMemcpy(char* to, const char* from, std::size_t size, int) {
  Call call(__func__);
  const Error error = copy(call, to, from, size, stream_of(nullptr));
  finish(call, stream_of(nullptr));
  return error;
}

EXPORTED Error cudaMemsetAsync(char* start, int byte, std::size_t size, Stream* stream) {
  const Call call(__func__);
  const Side target = side_at(start, size);
  if (target.kind != Side::kDevice) {
    return fail(kInvalidValue);
  }
  enqueue(stream_of(stream), {.run = [=] { std::memset(target.bytes, byte, size); }});
  return kSuccess;
}

/// Where the host can reach the device's memory at `pointer`.
EXPORTED char* double_bytes_at(const char* pointer) {
  const Call call(nullptr);
  return side_at(pointer, 1).bytes;
}

EXPORTED std::size_t double_pinned_bytes() {
  const Call call(nullptr);
  std::size_t total = 0;
  for (const auto& [start, range] : pinned) {
    total += range.size;
  }
  return total;
}

}  // namespace stoker::runtime_double
