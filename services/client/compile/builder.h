#pragma once

#include <memory>

#include "services/client/compile/pool_client.h"
#include "services/contracts/compile/installation.h"
#include "stoker/cache.h"
#include "stoker/compiler.h"

namespace stoker::compile {

/// Gets planned builds built by one stack. Thread-safe.
class Builder {
 public:
  explicit Builder(const Stack& stack);

  const Stack& stack() const { return stack_; }
  /// This process, as it is now.
  Requester requester() const;

  /// From the cache, or else the pool. If neither could help, the artifact is empty, its origin is
  /// `kLocal`, and the caller should build it. Such a build saw more than its key covers, so it is
  /// never stored.
  Result<Artifact> fetch(const Plan& plan, BuildPriority priority, const WaitLimit& wait_limit);

  /// Has the pool precompile the headers that the plan's source starts with.
  Status precompile(Plan plan);

  /// Whether any lookup has failed, as opposed to missed.
  bool saw_cache_trouble() const;

 private:
  Stack stack_;
  Path memo_directory_;
  Result<cache::Client> cache_;
  Result<std::unique_ptr<PoolClient>> pool_;
};

}  // namespace stoker::compile
