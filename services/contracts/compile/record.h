#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/result.h"

namespace stoker::compile {

/// A list of byte strings behind a tag that gives their format and version, such as "product 1".
std::string pack_record(std::string_view tag, std::span<const std::string> fields);

/// Views into `record`. `Corrupt` if it has another tag, is cut short, or has bytes to spare.
Result<std::vector<std::string_view>> unpack_record(std::string_view tag, std::string_view record);

}  // namespace stoker::compile
