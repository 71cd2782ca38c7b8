#pragma once

#include <string>

#include "services/contracts/checkpoint/contents.h"

namespace stoker::checkpoint {

/// Returns the contents of `.metadata`, the pickled `torch.distributed.checkpoint.Metadata` by
/// which stock DCP reads a step. DCP has one value for each tensor key, so for a per-rank key it is
/// given the lowest rank's.
std::string encode_dcp_metadata(const Contents& contents);

}  // namespace stoker::checkpoint
