#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/result.h"

namespace stoker::compile {

/// Packs a list of byte strings into one, behind a tag that gives their format and its version,
/// such as "product 1". docs/formats.md gives the layout.
std::string pack_record(std::string_view tag, std::span<const std::string> fields);

/// Returns the fields, which point into `record`. `Corrupt` if it has another tag, is cut short, or
/// has bytes left over.
Result<std::vector<std::string_view>> unpack_record(std::string_view tag, std::string_view record);

}  // namespace stoker::compile
