#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/result.h"

namespace stoker::cli {

struct TraceOptions {
  std::string output = "stoker-trace.json";
  std::optional<double> seconds;
  std::vector<std::string> command;
};

/// Records while the command runs, and returns its exit status. With no command, it records for
/// `seconds` or until Ctrl-C.
Result<int> trace(const TraceOptions& options);

}  // namespace stoker::cli
