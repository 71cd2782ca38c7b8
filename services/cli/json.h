#pragma once

#include <string>

#include "common/json.h"

namespace stoker::cli {

/// What `--json` prints. Keys stay in the order in which they were added.
using Json = nlohmann::ordered_json;

inline Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace stoker::cli
