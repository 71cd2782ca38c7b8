#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <stop_token>
#include <string>

#include "compile_worker/toolchains/toolchain_registry.h"
#include "stoker/cache.h"

namespace stoker::compile {

struct WorkerResult {
  /// The product, from `pack_product`.
  std::string packed_product;
  /// True if it came from the cache, so that no compiler ran.
  bool reused = false;
};

/// Does the work of a build once it has left the queue: checks the cache, compiles, and stores the
/// product. The pool has one, which all the builds' threads share. Thread-safe.
class Worker {
 public:
  Worker(const ToolchainRegistry& toolchains, Stack stack, const Clock& clock,
         host::Metrics& metrics);

  /// Runs the build's compiler on this host. Besides the errors of `interpret_run`, it fails with
  /// `Unsupported` if the toolchain or the inputs changed meanwhile.
  Result<Product> compile(const ReadyBuild& ready, const BuildLimits& limits,
                          const std::stop_token& stop) const;

  /// Returns the product from the cache namespace `space` if it is there by now, waiting if another
  /// host's pool is building it. Otherwise calls `make`, and stores the result. A cache that fails
  /// or is down never fails the build. If `space` is empty, it only calls `make`.
  Result<WorkerResult> get_or_build(const ReadyBuild& ready, const std::string& space,
                                    const std::stop_token& stop,
                                    const std::function<Result<Product>()>& make);

 private:
  Result<cache::Client> cache_for(const std::string& space);

  const ToolchainRegistry& toolchains_;
  Stack stack_;
  const Clock& clock_;
  host::Counter& store_errors_;
  host::Histogram& build_seconds_;
  std::mutex mutex_;
  std::map<std::string, cache::Client> caches_;
};

}  // namespace stoker::compile
