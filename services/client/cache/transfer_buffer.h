#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>

#include "common/shared_memory.h"

namespace stoker::cache {

/// Shared memory that carries large values to and from the daemon.
struct TransferBuffer {
  SharedMemory memory;
  pid_t owner = 0;
  /// False once a request that carried it went unanswered, since a daemon may yet serve that.
  bool reusable = true;
};

/// Keeps one buffer between calls, since the first touch of a page costs more than copying it.
/// Thread-safe, and takes no locks; a forked child never uses its parent's buffer.
class TransferBuffers {
 public:
  /// The largest buffer that is kept, and so the most that a batch should move at once.
  static constexpr Bytes kKeptSize = mebibytes(32);

  TransferBuffers() = default;
  TransferBuffers(const TransferBuffers&) = delete;
  TransferBuffers& operator=(const TransferBuffers&) = delete;
  ~TransferBuffers();

  Result<std::unique_ptr<TransferBuffer>> take(Bytes at_least);
  /// Only after the daemon has answered: until then it may still read or write the buffer.
  void give_back(std::unique_ptr<TransferBuffer> buffer);

 private:
  std::atomic<TransferBuffer*> kept_ = nullptr;
};

}  // namespace stoker::cache
