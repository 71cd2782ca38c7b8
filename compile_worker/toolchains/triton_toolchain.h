#pragma once

#include <list>
#include <mutex>

#include "common/thread_pool.h"
#include "compile_worker/toolchains/toolchain.h"
#include "services/host/metrics.h"

namespace stoker::compile {

/// Triton's IR to cubins, with no GPU. Loading Triton takes longer than most kernels do, so a
/// worker stays, and forks for each build. It runs one at a time, and is dropped if one fails.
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

  Result<std::unique_ptr<WarmWorker>> take_worker(const BuildLimits& limits);

  host::Gauge& warm_workers_;
  /// A worker dies with the thread that started it, so that must outlast any one build.
  ThreadPool starter_{1};
  std::mutex mutex_;
  std::list<std::unique_ptr<WarmWorker>> idle_;  ///< The latest used first.
};

}  // namespace stoker::compile
