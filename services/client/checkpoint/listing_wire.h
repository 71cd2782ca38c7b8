#pragma once

#include "services/contracts/checkpoint/steps.h"

/// How the ranks of a job show each other what they have listed, or why they could not. Only what
/// `step_policy.h` reads is passed on.
namespace stoker::checkpoint {

std::string encode_listing(const Result<Listing>& listing);
Result<Listing> decode_listing(std::string_view bytes);

}  // namespace stoker::checkpoint
