#pragma once

#include <memory>

#include "services/host/service.h"

namespace stoker::agent {

/// The supervisor. It owns devices and memory, and runs no client's code.
std::unique_ptr<host::Service> make_agent_service();

}  // namespace stoker::agent
