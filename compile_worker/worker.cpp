#include "compile_worker/worker.h"

#include "services/host/log.h"

namespace stoker::compile {
namespace {

constexpr int kMostAttempts = 3;

}  // namespace

Worker::Worker(const Toolchains& toolchains, cache::Client cache, const Clock& clock,
               host::Metrics& metrics)
    : toolchains_(toolchains),
      cache_(std::move(cache)),
      clock_(clock),
      builds_(metrics.counter("stoker_compile_builds_total", "Jobs that ran a compiler.")),
      retries_(metrics.counter("stoker_compile_retries_total",
                               "Builds started again because their compiler was killed.")),
      store_errors_(metrics.counter("stoker_compile_store_errors_total",
                                    "Products that the cache did not take.")),
      build_seconds_(
          metrics.histogram("stoker_compile_build_seconds", "How long successful builds took.")) {}

/// The client has counted its miss already, so this counts a lookup only if it will hit.
std::optional<std::string> Worker::stored_product(const cache::Key& key) {
  const auto present = cache_.contains({&key, 1});
  if (!present || !present->front()) {
    return std::nullopt;
  }
  cache::Lookup found = cache_.get(key);
  if (!found.hit() || !unpack_product(found.value)) {
    return std::nullopt;
  }
  return std::move(found.value);
}

Result<Finished> Worker::run(const ReadyJob& ready, const Limits& limits,
                             const std::stop_token& stop) {
  if (auto stored = stored_product(ready.key)) {
    return Finished{*std::move(stored), true};
  }

  builds_.Increment();
  const Instant start = clock_.now();
  auto product = ready.toolchain->build(ready, limits, stop);
  for (int attempt = 1; !product && product.error().code == Code::kUnavailable; ++attempt) {
    log::warning("{}: {}", ready.job.source_path, product.error().message);
    if (attempt == kMostAttempts) {
      return fail(Code::kUnsupported, "the pool's compiler was killed {} times", attempt);
    }
    retries_.Increment();
    product = ready.toolchain->build(ready, limits, stop);
  }
  STOKER_TRY(product);
  STOKER_TRY(toolchains_.check_unchanged(ready.toolchain->installation().name));
  const Duration took = clock_.now() - start;
  build_seconds_.Observe(to_seconds(took));
  product->compile_time = std::chrono::duration_cast<std::chrono::milliseconds>(took);

  Finished finished{pack_product(*product), false};
  const auto stored = cache_.put(cache::Item{ready.key, finished.packed_product,
                                             cache::PutMode::kReplace, product->compile_time});
  if (!stored) {
    store_errors_.Increment();
    log::warning("{} was built but not cached: {}", ready.job.source_path, stored.error().message);
  }
  return finished;
}

}  // namespace stoker::compile
