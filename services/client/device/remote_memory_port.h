#pragma once

#include <memory>

#include "services/client/device/agent_session.h"
#include "services/contracts/device/memory_port.h"

namespace stoker::agent {

/// The memory of an agent on another host, which is copied in messages. Its mappings only stand
/// for segments, and cannot be read or written.
std::unique_ptr<MemoryPort> remote_memory_port(std::shared_ptr<AgentSession> session);

}  // namespace stoker::agent
