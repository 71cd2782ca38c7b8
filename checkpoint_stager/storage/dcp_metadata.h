#pragma once

#include <string>

#include "services/contracts/checkpoint/contents.h"

namespace stoker::checkpoint {

/// The pickled `torch.distributed.checkpoint.Metadata` by which stock DCP reads a step. Of a
/// per-rank key it describes the lowest holder's value.
std::string encode_dcp_metadata(const Contents& contents);

}  // namespace stoker::checkpoint
