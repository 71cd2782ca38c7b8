#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "common/bytes.h"
#include "common/fd.h"
#include "services/contracts/device/layout.h"

namespace stoker::agent {

/// The most bytes that one `AgentRead` or `AgentWrite` request may cover.
inline constexpr uint64_t kMaxCopyBytes = mebibytes(8).count;

/// A segment of the agent's memory, mapped into this process. It points to the first byte, and the
/// segment is unmapped with the last copy. Unless the memory is the host's, the address can be used
/// only through the port.
using Mapping = std::shared_ptr<std::byte>;

/// How a process maps and copies one kind of device memory: the host's, a GPU's, or another host's.
/// A copy is complete when its call returns. Thread-safe.
class MemoryPort {
 public:
  virtual ~MemoryPort() = default;

  /// The device, in this process's numbering.
  virtual dlpack::Device device() const = 0;
  /// Maps the segment that the agent calls `id`. The caller keeps the descriptor, and the mapping
  /// may outlive the port.
  virtual Result<Mapping> map(uint64_t id, const Fd& segment, uint64_t bytes, bool read_only) = 0;
  /// Writes a dense copy of `source` to mapped memory. The two may overlap.
  virtual Status write(const StridedView& source, std::byte* destination) = 0;
  /// Fills `host` from the mapped memory at `source`.
  virtual Status read(const std::byte* source, std::span<std::byte> host) = 0;
  virtual Status zero(std::span<std::byte> memory) = 0;

  /// Records that mapped memory has been lent through DLPack. A GPU library that borrows memory
  /// queues work on it which the executor cannot see. Keep the result until the loan ends:
  /// destroying it waits for that work.
  virtual std::shared_ptr<const void> lend() { return nullptr; }
  /// Waits for the work that current borrowers have queued. Call it before a launch. Copies wait by
  /// themselves.
  virtual Status wait_for_borrowers() { return {}; }
};

std::unique_ptr<MemoryPort> host_memory_port();

/// Returns the port for a device of this host. `kind` is a `StokerMemoryKind`, and an unknown one
/// is `Unsupported`.
Result<std::unique_ptr<MemoryPort>> open_memory_port(uint32_t kind, std::string_view uuid);

}  // namespace stoker::agent
