#pragma once

#include <vector>

#include "stoker/backend.h"

namespace stoker::vulkan {

/// Describes the adapters, for the supervisor. Listing them loads every driver on the host, so a
/// child process does it: then none stays in the agent's memory, or can crash it.
std::vector<StokerDeviceInfo> survey();

}  // namespace stoker::vulkan
