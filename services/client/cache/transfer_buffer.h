#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>

#include "common/shared_memory.h"

namespace stoker::cache {

/// Shared memory that carries large values to and from the daemon.
struct TransferBuffer {
  SharedMemory memory;
  /// The process that made it. A forked child shares the memory, and so must not use it.
  pid_t owner = 0;
  /// False once a request that carried it went unanswered, since a daemon may yet write to it.
  bool reusable = true;
};

/// Keeps one buffer between calls, because faulting in a fresh page takes longer than copying it.
/// Thread-safe. It takes no locks, so a forked child may use it, and gets a buffer of its own.
class TransferBuffers {
 public:
  /// The largest buffer that is kept, and so the most that a batch should move at once.
  static constexpr Bytes kKeptSize = mebibytes(32);

  TransferBuffers() = default;
  TransferBuffers(const TransferBuffers&) = delete;
  TransferBuffers& operator=(const TransferBuffers&) = delete;
  ~TransferBuffers();

  /// Returns the kept buffer if it is free and large enough, and otherwise a new one.
  Result<std::unique_ptr<TransferBuffer>> take(Bytes at_least);
  /// Offers a buffer, which may be null, for reuse. Call it only after the daemon has answered:
  /// until then the daemon may still read or write the buffer.
  void give_back(std::unique_ptr<TransferBuffer> buffer);

 private:
  std::atomic<TransferBuffer*> kept_ = nullptr;
};

}  // namespace stoker::cache
