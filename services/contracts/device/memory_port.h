#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "common/bytes.h"
#include "common/fd.h"
#include "services/contracts/device/layout.h"

namespace stoker::agent {

/// The most that one `AgentRead` or `AgentWrite` covers.
inline constexpr uint64_t kMaxCopyBytes = mebibytes(8).count;

/// Points to the first byte of a segment in this process, and unmaps it with the last copy.
using Mapping = std::shared_ptr<std::byte>;

/// How a client reaches one kind of device memory. Copies are complete when they return.
/// Thread-safe.
class MemoryPort {
 public:
  virtual ~MemoryPort() = default;

  /// The device as this process numbers it.
  virtual dlpack::Device device() const = 0;
  /// `id` is the session's name for the segment. The mapping may outlive the port.
  virtual Result<Mapping> map(uint64_t id, const Fd& segment, uint64_t bytes, bool read_only) = 0;
  /// `source` may overlap `destination`.
  virtual Status write(const StridedView& source, std::byte* destination) = 0;
  virtual Status read(const std::byte* source, std::span<std::byte> host) = 0;
  virtual Status zero(std::span<std::byte> memory) = 0;

  /// A GPU library that borrows memory queues work on it, which the executor cannot see. The
  /// result is held for as long as the loan, and letting go of it waits for that work.
  virtual std::shared_ptr<const void> lend() { return nullptr; }
  /// Waits for the work that present borrowers have queued. Copies do so by themselves.
  virtual Status wait_for_borrowers() { return {}; }
};

std::unique_ptr<MemoryPort> host_memory_port();

/// The port for a device of this host. `kind` is a `StokerMemoryKind`.
Result<std::unique_ptr<MemoryPort>> open_memory_port(uint32_t kind, std::string_view uuid);

}  // namespace stoker::agent
