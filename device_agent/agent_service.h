#pragma once

#include <memory>

#include "services/host/service.h"

namespace stoker::agent {

/// Makes the service that `stoker-agent` runs. Its process is called the supervisor: it owns the
/// devices and their memory, and leaves every client's code to an executor process.
std::unique_ptr<host::Service> make_agent_service();

}  // namespace stoker::agent
