#pragma once

#include <cstdint>

#include "common/result.h"
#include "device_agent/executor/control.h"

/// Every failure in an executor ends it: nothing in a process that ran a bad kernel can be trusted,
/// and a warm spare costs less than finding out.
namespace stoker::agent {

/// From now on a fatal signal is reported to the supervisor, and leaves no core file.
void report_fatal_signals();
/// Reports from this thread will name the stream.
void set_current_stream(uint32_t stream);

[[noreturn]] void die(Report report);
[[noreturn]] void die(const Error& error);

inline void require(const Status& status) {
  if (!status) {
    die(status.error());
  }
}

}  // namespace stoker::agent
