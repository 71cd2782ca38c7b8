#pragma once

#include <stop_token>
#include <string>

#include "compile_worker/toolchains.h"
#include "stoker/cache.h"

namespace stoker::compile {

struct Finished {
  std::string packed_product;
  /// The cache had it by the time that its turn came.
  bool reused = false;
};

/// Takes a job from the queue to the cache. Thread-safe.
class Worker {
 public:
  Worker(const Toolchains& toolchains, cache::Client cache, const Clock& clock,
         host::Metrics& metrics);

  /// Tries again if something kills the compiler. Trouble with the cache fails no job.
  Result<Finished> run(const ReadyJob& ready, const Limits& limits, const std::stop_token& stop);

 private:
  std::optional<std::string> stored_product(const cache::Key& key);

  const Toolchains& toolchains_;
  cache::Client cache_;
  const Clock& clock_;
  host::Counter& builds_;
  host::Counter& retries_;
  host::Counter& store_errors_;
  host::Histogram& build_seconds_;
};

}  // namespace stoker::compile
