#pragma once

#include <istream>
#include <string>

namespace stoker::cli {

/// Sums up a run from its log, in which `stoker-c++` and the PyTorch adapters have written one
/// line of JSON for each lookup. Returns a few lines for a person, or one of JSON.
std::string report_run(std::istream& log, int restarts, bool as_json);

}  // namespace stoker::cli
