#pragma once

#include <vector>

#include "stoker/backend.h"

namespace stoker::vulkan {

/// Describes the usable devices, for the supervisor. Listing them loads every Vulkan driver on the
/// host, so it is done in a child process: that way no driver stays in the agent's memory, or can
/// crash it. Throws a `STOKER_UNAVAILABLE` failure if there is no device, or a driver crashes or
/// hangs.
std::vector<StokerDeviceInfo> list_devices();

}  // namespace stoker::vulkan
