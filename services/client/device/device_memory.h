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

/// An allocation in the agent, mapped here. It is freed with the last pointer to it.
struct Buffer {
  uint64_t handle = 0;
  uint64_t segment = 0;
  uint64_t offset = 0;
  uint64_t bytes = 0;
  bool read_only = false;
  Mapping mapping;

  std::byte* data() const { return mapping.get() + offset; }
};

struct Attached {
  std::shared_ptr<const Buffer> buffer;
  Layout layout;
};

enum class Published : uint8_t { kTensor, kWeights };

/// A client's side of its memory in the agent. Segments stay mapped while the agent caches them,
/// since first touches cost far more than the allocation. Thread-safe.
class DeviceMemory : public std::enable_shared_from_this<DeviceMemory> {
 public:
  DeviceMemory(std::shared_ptr<AgentSession> session, std::unique_ptr<MemoryPort> port)
      : session_(std::move(session)), port_(std::move(port)) {}

  MemoryPort& port() const { return *port_; }

  Result<std::shared_ptr<const Buffer>> allocate(uint64_t bytes, std::string_view label);
  Result<std::vector<Attached>> attach(std::span<const std::string> names);
  Status publish(std::string_view name, const StridedView& source,
                 Published as = Published::kTensor);
  /// The buffer that holds all of `range`, or null.
  std::shared_ptr<const Buffer> find(ByteView range);
  Status empty_cache();
  /// Drops the mappings that no buffer uses, once the session has ended.
  void unmap_cached();

 private:
  Result<std::shared_ptr<const Buffer>> adopt(schema::AgentBuffer::Reader placed,
                                              const Result<Fd>& segment, uint64_t bytes,
                                              bool read_only);
  Status free(rpc::Request<schema::AgentFree>& request);
  void free(const Buffer& buffer);
  void unmap(capnp::List<uint64_t>::Reader segments);

  const std::shared_ptr<AgentSession> session_;
  const std::unique_ptr<MemoryPort> port_;
  std::mutex publishing_;
  std::mutex mutex_;
  std::unordered_map<uint64_t, Mapping> segments_;
  std::map<const std::byte*, std::weak_ptr<const Buffer>> buffers_;
};

}  // namespace stoker::agent
