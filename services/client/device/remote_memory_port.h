#pragma once

#include <memory>

#include "services/client/device/agent_session.h"
#include "services/contracts/device/memory_port.h"

namespace stoker::agent {

/// Returns the port for an agent on another host, which copies through `AgentRead` and `AgentWrite`
/// requests. Its mappings are inaccessible address ranges that only identify a place in a segment.
std::unique_ptr<MemoryPort> remote_memory_port(std::shared_ptr<AgentSession> session);

}  // namespace stoker::agent
