#pragma once

#include <optional>

#include "device_agent/memory/allocator.h"
#include "device_agent/supervisor/executor_process.h"
#include "device_agent/supervisor/kernel_store.h"
#include "device_agent/supervisor/watchdog.h"

namespace stoker::agent {

/// What is known when an executor has ended.
struct FaultScene {
  const ExecutorProcess::Ending& ending;
  /// Set if the supervisor killed it for this.
  const std::optional<Watchdog::Overdue>& overdue;
  const LaunchQueue& queue;
  const KernelStore& kernels;
  const Allocator& allocator;
};

/// The error for the client: which kernel, what it did, and to which buffer if that can be told.
Error explain_fault(const FaultScene& scene);

/// "kernel scale", or "the executor" if none was running.
std::string name_culprit(const FaultScene& scene);

}  // namespace stoker::agent
