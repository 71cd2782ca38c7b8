#pragma once

#include "common/clock.h"
#include "common/result.h"

namespace stoker::cli {

struct TopOptions {
  double interval = 1;
  bool once = false;
  bool as_json = false;
};

/// Shows the live jobs and the daemons' figures. A terminal is redrawn until q or Ctrl-C, and any
/// other output gets one screen.
Result<int> top(const TopOptions& options);

}  // namespace stoker::cli
