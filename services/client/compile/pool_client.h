#pragma once

#include <memory>

#include "services/client/compile/plan.h"
#include "services/contracts/compile/run_compiler.h"
#include "stoker/compiler.h"

namespace stoker::rpc {
class Channel;
}

namespace stoker::compile {

struct PoolResult {
  std::string packed_product;
  bool reused = false;
  Duration queue_wait{};
  std::uint32_t queue_depth = 0;
};

/// A connection to `stoker-compile`. Thread-safe. Once the pool has hung or failed to start, every
/// client on this host fails at once, until a brief probe finds it answering.
class PoolClient {
 public:
  static Result<std::unique_ptr<PoolClient>> open(const Stack& stack);
  PoolClient(std::unique_ptr<rpc::Channel> channel, Path trouble_file, std::string space);
  ~PoolClient();

  /// Uploads what the pool lacks, and waits for as long as the pool is alive. A `CompileError` is
  /// the build's own fault.
  Result<PoolResult> build(const Plan& plan, BuildPriority priority, const WaitLimit& wait_limit);

 private:
  Status check_breaker();
  void trip_breaker();
  Result<PoolResult> submit(const Plan& plan, BuildPriority priority, const WaitLimit& wait_limit);
  Status upload(const Plan& plan, const std::vector<Digest>& digests, const WaitLimit& wait_limit);

  std::unique_ptr<rpc::Channel> channel_;
  Path trouble_file_;
  std::string space_;
};

}  // namespace stoker::compile
