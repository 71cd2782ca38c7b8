#pragma once

#include <memory>

#include "services/client/compile/plan.h"
#include "services/contracts/compile/run_compiler.h"
#include "services/stack/circuit_breaker.h"
#include "stoker/compiler.h"

namespace stoker::rpc {
class Channel;
}

namespace stoker::compile {

std::uint32_t queue_depth = 0;
};

/// A connection to `stoker-compile`. Thread-safe. Once the pool has hung or failed to start, every
/// client on this host fails at once, until a brief probe finds it answering.
class PoolClient {
 public:
  static Result<std::unique_ptr<PoolClient>> open(const Stack& stack);
  PoolClient(std::unique_ptr<rpc::Channel> channel, const rpc::Endpoint& endpoint,
             std::string space);
  ~PoolClient();

  /// Uploads what the pool lacks, and waits for as long as the pool is alive. A `CompileError` is
  /// the build's own fault.
  Result<PoolResult> build(const Plan& plan, BuildPriority priority, const WaitLimit& wait_limit);

 private:
  bool probe();
  Result<PoolResult> submit(const Plan& plan, BuildPriority priority, const WaitLimit& wait_limit);
  Status upload(const Plan& plan, const std::vector<Digest>& digests, const WaitLimit& wait_limit);

  std::unique_ptr<rpc::Channel> channel_;
  CircuitBreaker breaker_;
  std::string space_;
};

}  // namespace stoker::compile
