#pragma once

#include <condition_variable>
#include <mutex>
#include <unordered_map>

#include "device_agent/backends/backend.h"
#include "device_agent/executor/control.h"

namespace stoker::agent {

/// The memory segments and kernels that an executor has been given.
///
/// They arrive on the control socket while commands arrive through the launch queue, so a command
/// can come before what it uses, and lookups wait for that. The client frees nothing that a queued
/// command uses, so a lookup's result stays valid until the command completes. Thread-safe.
class ResourceTable {
 public:
  struct Segment {
    StokerMemory* memory = nullptr;
    /// The segment's first byte, in the addresses that this device's kernels use.
    uint64_t address = 0;
    uint64_t bytes = 0;
    /// This and the next two are as in `ControlMessage`.
    bool guarded = false;
    uint64_t guarded_offset = 0;
    uint64_t guarded_bytes = 0;
  };

  ResourceTable(const StokerBackend& backend, StokerDevice* device)
      : backend_(backend), device_(device) {}

  const StokerBackend& backend() const { return backend_; }
  StokerDevice* device() const { return device_; }

  Status add_segment(const ControlMessage& message, const Fd& memory);
  void drop_segment(uint64_t id);
  void add_kernel(const ControlMessage& message, Fd binary);
  void drop_kernel(uint64_t id);

  /// Returns the segment, after waiting for it to be added if need be.
  const Segment& segment(uint64_t id);
  /// Returns null if the segment has not been added yet.
  const Segment* find_segment(uint64_t id);
  /// Returns the kernel, after waiting for it to be added if need be. A kernel is loaded at its
  /// first use, so that a replacement executor pays only for those that are launched again.
  Result<StokerKernel*> kernel(uint64_t id);
  /// Whether `kernel` would return without waiting or loading.
  bool is_loaded(uint64_t id);

 private:
  struct Kernel {
    ControlMessage message;
    Fd binary;
    std::mutex loading;
    StokerKernel* loaded = nullptr;
  };

  template <class Map>
  typename Map::mapped_type& await(Map& map, uint64_t id);

  const StokerBackend& backend_;
  StokerDevice* const device_;
  std::mutex mutex_;
  std::condition_variable added_;
  std::unordered_map<uint64_t, Segment> segments_;
  std::unordered_map<uint64_t, Kernel> kernels_;
};

}  // namespace stoker::agent
