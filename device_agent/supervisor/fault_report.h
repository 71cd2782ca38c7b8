#pragma once

#include <optional>

#include "device_agent/memory/allocator.h"
#include "device_agent/supervisor/executor_process.h"
#include "device_agent/supervisor/kernel_store.h"
#include "device_agent/supervisor/watchdog.h"

namespace stoker::agent {

/// What the supervisor knows when an executor has ended. It borrows all of its members.
struct FaultEvidence {
  const ExecutorProcess::Ending& ending;
  /// Set if the supervisor killed the executor because of this timeout.
  const std::optional<Watchdog::Overdue>& overdue;
  const LaunchQueue& queue;
  const KernelStore& kernels;
  const Allocator& allocator;
};

/// Writes the error for the client: which kernel failed, how, and on which buffer if that can be
/// told. It is safe whatever a kernel wrote into the queue or the report.
Error explain_fault(const FaultEvidence& evidence);

/// Names what was running, as in "kernel scale" or "model net.pt2". If nothing was, it returns "the
/// executor".
std::string name_running_work(const FaultEvidence& evidence);

}  // namespace stoker::agent
