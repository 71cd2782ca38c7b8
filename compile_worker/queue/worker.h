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
  std::string packed_product;
  /// No compiler ran for this request.
  bool reused = false;
};

/// Takes a build from the queue to the cache. Thread-safe.
class Worker {
 public:
  Worker(const ToolchainRegistry& toolchains, Stack stack, const Clock& clock,
         host::Metrics& metrics);

  /// Runs the build's compiler on this host.
  Result<Product> compile(const ReadyBuild& ready, const BuildLimits& limits,
                          const std::stop_token& stop) const;

  /// Stores what `make` gives, unless the namespace has the key by now, or gets it from another
  /// host's pool that is building it. Trouble with the cache fails no build. With an empty `space`,
  /// the cache is left alone.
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
