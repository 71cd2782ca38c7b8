#pragma once

#include "services/contracts/checkpoint/steps.h"

/// Encodes a rank's listing, or the error that it got instead, for the other ranks of its job. Only
/// the fields that a restore reads are kept. Ranks may reach one directory by different paths, so
/// each gives its own. The encoding is never stored.
namespace stoker::checkpoint {

/// Of the steps' metrics, it keeps those that `ranking` or any step's own ranking names.
std::string encode_listing(const Result<Listing>& listing, const Path& directory,
                           const std::optional<Ranking>& ranking);
/// Returns the listing or the error that was encoded, or `InvalidArgument` if `bytes` are neither.
Result<Listing> decode_listing(std::string_view bytes, const Path& directory);

}  // namespace stoker::checkpoint
