#pragma once

#include <cstdint>
#include <string_view>

#include "common/result.h"
#include "device_agent/executor/control.h"

/// How an executor fails. Every failure ends the process, after a `CrashReport` to the supervisor:
/// nothing in a process that has run a bad kernel can be trusted, and the spare executor makes
/// replacing it cheap.
namespace stoker::agent {

/// Cuts off the stack trace that libtorch appends to an exception's message.
inline std::string_view without_stack_trace(std::string_view message) {
  return message.substr(0, message.find("\nException raised"));
}

/// Installs handlers that report a fatal signal or an uncaught exception and then exit, without a
/// core file.
void report_fatal_signals();
/// Makes the reports that this thread sends name `stream`.
void set_current_stream(uint32_t stream);

/// Sends the report and exits, without running destructors. It is safe in a signal handler.
[[noreturn]] void die(const CrashReport& report);
[[noreturn]] void die(const Error& error);

/// Dies if `status` is an error.
inline void require(const Status& status) {
  if (!status) {
    die(status.error());
  }
}

}  // namespace stoker::agent
