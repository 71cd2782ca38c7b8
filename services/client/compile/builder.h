#pragma once

#include <future>
#include <memory>

#include "services/client/compile/pool_client.h"
#include "services/contracts/compile/installation.h"
#include "stoker/cache.h"
#include "stoker/compiler.h"

namespace stoker::compile {

/// Gets the artifact for a planned build from a stack's cache, or else from its pool. `Compiler`,
/// `stoker-c++` and the Triton adapter all build through this. Thread-safe.
class Builder {
 public:
  /// Connects on first use. If the stack is misconfigured, builds are simply local.
  explicit Builder(const Stack& stack);

  /// Returns the folder in which Stoker's own compilers, such as `stoker-nvrtc`, are looked for.
  Path programs() const { return stack_.programs.empty() ? program_directory() : stack_.programs; }
  /// Captures this process's current environment and directory, for planning a build.
  Requester requester() const;

  /// Connects to a cache that is already running, in the background, so that a short-lived process
  /// can plan its build meanwhile. Destroying the result waits for that.
  std::future<void> connect_early();

  /// Returns the artifact from the cache or the pool. If neither can provide it, the result has no
  /// bytes and the origin `kLocal`, and the caller should run the compiler itself. That output is
  /// never cached, because outside the pool a compiler can read files that the key does not cover.
  ///
  /// Fails only with `CompileError`, `Cancelled`, or `Timeout` once `wait_limit` has run out.
  Result<Artifact> fetch(const BuildPlan& plan, BuildPriority priority,
                         const WaitLimit& wait_limit);

  /// Has the pool precompile the headers that the plan's source starts with, and waits for that.
  Status precompile(BuildPlan plan);

  /// Whether any lookup has ended in an error or a timeout. A miss does not count.
  bool saw_cache_trouble() const;

 private:
  Stack stack_;
  Path memo_directory_;
  Path cache_socket_;
  Result<cache::Client> cache_;
  Result<std::unique_ptr<PoolClient>> pool_;
};

}  // namespace stoker::compile
