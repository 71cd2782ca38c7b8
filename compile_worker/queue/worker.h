#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <stop_token>
#include <string>

#include "compile_worker/toolchains/toolchain_registry.h"
#include "stoker/cache.h"

namespace stoker::compile {

struct Finished {
  std::string packed_product;
  /// No compiler ran for this request.
  bool reused = false;
};

/// Takes a job from the queue to the cache. Thread-safe.
class Worker {
 public:
  Worker(const Toolchains& toolchains, Stack stack, const Clock& clock, host::Metrics& metrics);

  /// Runs the job's compiler on this host.
  Result<Product> build(const ReadyJob& ready, const Limits& limits,
                        const std::stop_token& stop) const;

  /// Stores what `make` gives, unless the namespace has the key by now, or gets it from another
  /// host's pool that is building it. Trouble with the cache fails no job. With an empty `space`,
  /// the cache is left alone.
  Result<Finished> run(const ReadyJob& ready, const std::string& space, const std::stop_token& stop,
                       const std::function<Result<Product>()>& make);

 private:
  Result<cache::Client> cache_for(const std::string& space);

  const Toolchains& toolchains_;
  Stack stack_;
  const Clock& clock_;
  host::Counter& store_errors_;
  host::Histogram& build_seconds_;
  std::mutex mutex_;
  std::map<std::string, cache::Client> caches_;
};

}  // namespace stoker::compile
