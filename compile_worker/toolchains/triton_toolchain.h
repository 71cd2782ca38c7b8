#pragma once

#include <list>
#include <mutex>

#include "common/thread_pool.h"
#include "compile_worker/toolchains/toolchain.h"
#include "services/host/metrics.h"

namespace stoker::compile {

/// Compiles Triton's IR to cubins, with no GPU. Importing Triton takes longer than compiling most
/// kernels, so this keeps warm workers: Python processes that have imported it, and fork for each
/// build. A worker runs one build at a time, and is discarded if that fails.
class TritonToolchain final : public Toolchain {
 public:
  TritonToolchain(const WorkspaceContext& workspace_context, Installation installation,
                  TemporaryDirectory root, host::Gauge& warm_workers);
  ~TritonToolchain() override;

  Result<Product> build(const ReadyBuild& ready, const BuildLimits& limits,
                        const std::stop_token& stop) override;
  void stop_idle_workers(Duration idle) override;

 private:
  class WarmWorker;

  /// Takes an idle worker that was started with these limits, or starts a new one.
  Result<std::unique_ptr<WarmWorker>> take_worker(const BuildLimits& limits);

  host::Gauge& warm_workers_;
  /// The thread that starts workers. Linux kills a worker when the thread that started it ends, so
  /// it cannot be a build's own thread.
  ThreadPool starter_{1};
  std::mutex mutex_;
  /// The idle workers, most recently used first.
  std::list<std::unique_ptr<WarmWorker>> idle_;
};

}  // namespace stoker::compile
