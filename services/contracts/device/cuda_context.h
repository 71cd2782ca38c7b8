#pragma once

#include <cstdint>
#include <memory>

#include "services/contracts/device/cuda_driver.h"

namespace stoker::cuda {

/// The device with that ordinal in this process. Loads the driver.
Result<DeviceId> device_at(int ordinal);

/// A device's primary context, which PyTorch uses too. It is kept for the life of the process,
/// since memory that was lent out may outlive every object of ours. Thread-safe.
class Context {
 public:
  static Result<Context> retain(int ordinal);

  DeviceId device() const { return device_; }

  /// Calls `work` with this context current, and leaves the thread's own as it was.
  template <class Work>
  auto enter(const Work& work) const -> decltype(work()) {
    STOKER_TRY(driver().cuCtxPushCurrent_v2(handle_));
    auto result = work();
    ContextHandle popped = nullptr;
    driver().cuCtxPopCurrent_v2.unchecked(&popped);
    return result;
  }

  /// For a thread that will use no other.
  Status adopt() const { return driver().cuCtxPushCurrent_v2(handle_); }

  // These return when the copy, which follows the stream's earlier work, is complete.
  Status upload(Address to, const void* from, std::uint64_t size, StreamHandle stream) const;
  Status download(void* to, Address from, std::uint64_t size, StreamHandle stream) const;

 private:
  DeviceId device_ = 0;
  ContextHandle handle_ = nullptr;
};

/// Exported memory, mapped into a context with unmapped addresses on each side. No queued work may
/// use it when it is destroyed.
class MappedMemory {
 public:
  /// `descriptor` stays the caller's.
  static Result<std::unique_ptr<MappedMemory>> map(const Context& context, int descriptor,
                                                   std::uint64_t size, Access access);

  MappedMemory(const Context& context, std::uint64_t size) : context_(context), size_(size) {}
  MappedMemory(const MappedMemory&) = delete;
  MappedMemory& operator=(const MappedMemory&) = delete;
  ~MappedMemory();

  Address address() const { return reserved_ + guard_; }

 private:
  Status import(int descriptor, Access access);

  const Context context_;
  const std::uint64_t size_;
  std::size_t guard_ = 0;
  Address reserved_ = 0;
  bool mapped_ = false;
};

}  // namespace stoker::cuda
