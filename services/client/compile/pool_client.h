#pragma once

#include <memory>

#include "services/client/compile/build_plan.h"
#include "services/contracts/compile/run_compiler.h"
#include "services/stack/circuit_breaker.h"
#include "stoker/compiler.h"

namespace stoker::rpc {
class Channel;
}

namespace stoker::compile {

/// A connection to `stoker-compile`. Once the pool has hung or failed to start in time, a circuit
/// breaker makes every client on this host fail at once, until a probe finds it answering.
/// Thread-safe.
class PoolClient {
 public:
  /// Does not wait for the daemon. Products go to the cache namespace in STOKER_CACHE_NAMESPACE.
  static Result<std::unique_ptr<PoolClient>> open(const Stack& stack);
  PoolClient(std::unique_ptr<rpc::Channel> channel, const rpc::Endpoint& endpoint,
             std::string space);
  ~PoolClient();

  /// Submits the build, uploads the inputs that the pool lacks, and waits for the product. If the
  /// pool dies, it tries once more. `CompileError` means that the build itself is at fault. After
  /// any other error, the caller may build for itself unless `wait_limit` has run out.
  Result<PoolResult> build(const BuildPlan& plan, BuildPriority priority,
                           const WaitLimit& wait_limit);

 private:
  bool probe();
  Result<PoolResult> submit(const BuildPlan& plan, BuildPriority priority,
                            const WaitLimit& wait_limit);
  Status upload(const BuildPlan& plan, const std::vector<Digest>& digests,
                const WaitLimit& wait_limit);

  std::unique_ptr<rpc::Channel> channel_;
  CircuitBreaker breaker_;
  std::string space_;
};

}  // namespace stoker::compile
