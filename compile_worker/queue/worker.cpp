#include "compile_worker/queue/worker.h"

#include "services/client/cache/uncounted_misses.h"
#include "services/host/log.h"
#include "services/rpc/await.h"

namespace stoker::compile {
namespace {

constexpr std::size_t kCachesKept = 16;

}  // namespace

Worker::Worker(const ToolchainRegistry& toolchains, Stack stack, const Clock& clock,
               host::Metrics& metrics)
    : toolchains_(toolchains),
      stack_(std::move(stack)),
      clock_(clock),
      store_errors_(metrics.counter("stoker_compile_store_errors_total",
                                    "Products that the cache did not take.")),
      build_seconds_(
          metrics.histogram("stoker_compile_build_seconds", "How long successful builds took.")) {}

Result<WorkerResult> Worker::get_or_build(const ReadyBuild& ready, const std::string& space,
                                          const std::stop_token& stop,
                                          const std::function<Result<Product>()>& make) {
  std::optional<cache::Client> cache;
  cache::Claim claim;
  if (!space.empty()) {
    STOKER_ASSIGN(cache, cache_for(space));
    const rpc::InterruptScope scope([&] { return stop.stop_requested(); });
    claim = cache->get_or_lease(ready.cache_key);
    STOKER_TRY(rpc::check_interrupt());
    if (claim.lookup.hit() && unpack_product(claim.lookup.value)) {
      return WorkerResult{std::move(claim.lookup.value), true};
    }
  }

  STOKER_ASSIGN(const Product product, make());
  if (!ready.spec.headers_only) {
    build_seconds_.Observe(to_seconds(product.compile_time));
  }
  WorkerResult finished{pack_product(product), false};
  if (!cache) {
    return finished;
  }
  // Replace any value that is there. The lookup above found none that could be used, so it would be
  // one that cannot be unpacked, or an equivalent product.
  const auto stored = cache->put(cache::Item{ready.cache_key, finished.packed_product,
                                             cache::PutMode::kReplace, product.compile_time});
  if (!stored) {
    store_errors_.Increment();
    log::warning("{} was built but not cached: {}", ready.spec.source_path, stored.error().message);
  }
  return finished;
}

Result<Product> Worker::compile(const ReadyBuild& ready, const BuildLimits& limits,
                                const std::stop_token& stop) const {
  const Instant start = clock_.now();
  STOKER_ASSIGN(Product product, ready.toolchain->build(ready, limits, stop));
  product.compile_time =
      std::chrono::duration_cast<std::chrono::milliseconds>(clock_.now() - start);
  STOKER_TRY(toolchains_.check_unchanged(*ready.toolchain));
  if (!ready.headers->is_complete() || !ready.libraries->is_complete()) {
    return fail(Code::kUnsupported, "something removed the build's inputs from the pool's disk");
  }
  return product;
}

Result<cache::Client> Worker::cache_for(const std::string& space) {
  const std::scoped_lock lock(mutex_);
  if (!caches_.contains(space)) {
    STOKER_ASSIGN(auto cache, cache::open_without_counting_misses(stack_, {.space = space}));
    if (caches_.size() == kCachesKept) {
      caches_.clear();
    }
    caches_.emplace(space, std::move(cache));
  }
  return caches_.at(space);
}

}  // namespace stoker::compile
