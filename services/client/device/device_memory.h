#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "services/client/device/agent_session.h"
#include "services/contracts/device/memory_port.h"

namespace stoker::agent {

/// One of the agent's buffers, mapped into this process. When the last pointer to it is destroyed,
/// the agent is called to free it.
struct Buffer {
  uint64_t handle = 0;
  /// The agent's id for the segment that holds the buffer, which starts `offset` bytes into it.
  uint64_t segment = 0;
  uint64_t offset = 0;
  uint64_t bytes = 0;
  bool read_only = false;
  /// The whole segment. On a GPU or another host, its addresses can be used only through a port.
  Mapping mapping;

  std::byte* data() const { return mapping.get() + offset; }
};

/// A published tensor that has been attached.
struct Attached {
  std::shared_ptr<const Buffer> buffer;
  Layout layout;
};

/// Whether to publish a named tensor, or a model's weights under their digest.
enum class Published : uint8_t { kTensor, kWeights };

/// The client's side of its memory in the agent: it allocates and frees buffers, and maps their
/// segments. A segment stays mapped for as long as the agent caches it, because the page faults of
/// a new mapping cost far more than the allocation. It must be owned by a `shared_ptr`, which each
/// buffer shares. Thread-safe.
class DeviceMemory : public std::enable_shared_from_this<DeviceMemory> {
 public:
  DeviceMemory(std::shared_ptr<AgentSession> session, std::unique_ptr<MemoryPort> port)
      : session_(std::move(session)), port_(std::move(port)) {}

  MemoryPort& port() const { return *port_; }

  Result<std::shared_ptr<const Buffer>> allocate(uint64_t bytes, std::string_view label);
  /// Maps published tensors read-only. If one fails, none is attached.
  Result<std::vector<Attached>> attach(std::span<const std::string> names);
  /// Copies `source` into memory that the agent keeps under `name`.
  Status publish(std::string_view name, const StridedView& source,
                 Published as = Published::kTensor);
  /// Returns the live buffer that contains all of `range`, or null if there is none.
  std::shared_ptr<const Buffer> find(ByteView range);
  Status empty_cache();
  /// Unmaps the segments that no buffer uses. Call it once the session has ended.
  void unmap_cached();

 private:
  /// Takes ownership of a buffer in the agent's reply, and maps its segment if that is new.
  Result<std::shared_ptr<const Buffer>> adopt(schema::AgentBuffer::Reader placed,
                                              const Result<Fd>& segment, uint64_t bytes,
                                              bool read_only);
  Status free(rpc::Request<schema::AgentFree>& request);
  void free(const Buffer& buffer);
  void unmap(capnp::List<uint64_t>::Reader segments);

  const std::shared_ptr<AgentSession> session_;
  const std::unique_ptr<MemoryPort> port_;
  /// It is held throughout `publish`, since the agent stages one tensor for a session at a time.
  std::mutex publishing_;
  /// It guards the two maps.
  std::mutex mutex_;
  std::unordered_map<uint64_t, Mapping> segments_;
  std::map<const std::byte*, std::weak_ptr<const Buffer>> buffers_;
};

}  // namespace stoker::agent
