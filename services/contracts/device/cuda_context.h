#pragma once

#include <cstdint>
#include <memory>

#include "services/contracts/device/cuda_driver.h"

namespace stoker::cuda {

/// Returns the GPU that has that ordinal in this process. It loads the driver if need be.
Result<DeviceId> device_at(int ordinal);

/// A GPU's primary context, which is the one that PyTorch uses too. Once retained it is never
/// released, because memory lent through DLPack may outlive all of Stoker's objects. So copies are
/// cheap and always valid. Thread-safe.
class Context {
 public:
  static Result<Context> retain(int ordinal);

  DeviceId device() const { return device_; }

  /// Calls `work`, which returns a `Status` or a `Result`, with this context current. It then
  /// restores the thread's previous context.
  template <class Work>
  auto enter(const Work& work) const -> decltype(work()) {
    STOKER_TRY(driver().cuCtxPushCurrent_v2(handle_));
    auto result = work();
    ContextHandle popped = nullptr;
    driver().cuCtxPopCurrent_v2.unchecked(&popped);
    return result;
  }

  /// Makes this context current for good. It is for a thread that will never use another.
  Status adopt() const { return driver().cuCtxPushCurrent_v2(handle_); }

  // These two copy between the host and the GPU after the stream's earlier work, and return once
  // the copy is complete.
  Status upload(Address to, const void* from, std::uint64_t size, StreamHandle stream) const;
  Status download(void* to, Address from, std::uint64_t size, StreamHandle stream) const;

 private:
  DeviceId device_ = 0;
  ContextHandle handle_ = nullptr;
};

/// GPU memory that another process exported, mapped into a context. The addresses on each side are
/// left unmapped, so that a nearby stray access faults. No queued work may still use the memory
/// when this is destroyed.
class MappedMemory {
 public:
  /// The caller keeps `descriptor`, and may close it afterwards.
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
