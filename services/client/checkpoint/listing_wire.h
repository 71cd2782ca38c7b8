#pragma once

#include "services/contracts/checkpoint/steps.h"

/// Encodes a rank's listing, or the error that it got instead, for the other ranks of its job. Only
/// the fields that `steps_to_try` reads are kept. The encoding is never stored.
namespace stoker::checkpoint {

std::string encode_listing(const Result<Listing>& listing);
/// Returns the listing or the error that was encoded, or `InvalidArgument` if `bytes` are neither.
Result<Listing> decode_listing(std::string_view bytes);

}  // namespace stoker::checkpoint
