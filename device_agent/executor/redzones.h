#pragma once

#include <cstdint>

#include "device_agent/executor/resource_table.h"

/// Debug mode's check of the bytes on each side of a buffer, for writes too near to hit a guard
/// page. Both do nothing for a segment that is not guarded.
namespace stoker::agent {

void paint_canaries(const ResourceTable& table, const ResourceTable::Segment& segment);
/// Ends the executor, naming the argument, if the paint has changed.
void check_canaries(const ResourceTable& table, const ResourceTable::Segment& segment,
                    uint32_t argument);

}  // namespace stoker::agent
