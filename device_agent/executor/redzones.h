#pragma once

#include <cstdint>

#include "device_agent/executor/resource_table.h"

/// Debug mode's check for writes just outside a buffer, which are too near to reach an unmapped
/// page. The bytes on each side of the buffer, its redzones, are filled with a pattern before a
/// launch and compared with it afterwards. Both functions do nothing for a segment that is not
/// guarded.
namespace stoker::agent {

void fill_redzones(const ResourceTable& table, const ResourceTable::Segment& segment);
/// If the pattern has changed, ends the executor with a report that names `argument`.
void check_redzones(const ResourceTable& table, const ResourceTable::Segment& segment,
                    uint32_t argument);

}  // namespace stoker::agent
