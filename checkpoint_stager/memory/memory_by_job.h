#pragma once

#include <list>
#include <memory>

#include "checkpoint_stager/memory/slot_ring.h"
#include "services/host/job_series.h"

namespace stoker::checkpoint {

/// Adds up the memory in slots by job, and by whom it is held for. The jobs beyond the largest
/// `host::kMostLabelledJobs` share one label, so that the series still add up to the whole.
host::JobSeries::Values memory_by_job(const std::list<std::shared_ptr<SlotRing>>& rings,
                                      const std::string& user);

}  // namespace stoker::checkpoint
