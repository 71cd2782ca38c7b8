#include "services/client/compile/builder.h"

#include "common/catching.h"
#include "services/stack/pool_files.h"

namespace stoker::compile {
namespace {

Result<Artifact> artifact_from(const BuildPlan& plan, std::string_view packed) {
  STOKER_ASSIGN(Product product, unpack_product(packed));
  STOKER_TRY(fill_placeholders(product.bytes, plan.debug_folders));
  Artifact artifact;
  artifact.bytes = std::move(product.bytes);
  artifact.log = plan.with_requester_paths(product.log);
  artifact.lowered_names = std::move(product.lowered_names);
  artifact.compile_time = product.compile_time;
  return artifact;
}

Result<Artifact> from_pool(PoolClient& pool, const BuildPlan& plan, BuildPriority priority,
                           const WaitLimit& wait_limit) {
  STOKER_ASSIGN(const PoolResult result, pool.build(plan, priority, wait_limit));
  STOKER_ASSIGN(Artifact artifact, artifact_from(plan, result.packed_product));
  artifact.origin = result.reused ? BuildOrigin::kCache : BuildOrigin::kPool;
  artifact.queue_wait = result.queue_wait;
  artifact.queue_depth = result.queue_depth;
  return artifact;
}

}  // namespace

Builder::Builder(const Stack& stack)
    : stack_(stack), cache_(cache::Client::open(stack)), pool_(PoolClient::open(stack)) {
  if (const auto home = Home::find(stack.home); home && home->create()) {
    memo_directory_ = memo_directory(*home);
    cache_socket_ = home->endpoint(Daemon::kCache).socket_files()[0];
  }
}

Requester Builder::requester() const {
  std::error_code removed;
  const Path directory = std::filesystem::current_path(removed);
  return {local_launcher(), Memo(memo_directory_), current_environment(),
          removed ? Path("/proc/self/cwd") : directory};
}

std::future<void> Builder::connect_early() {
  std::future<void> connecting;
  if (cache_ && FileStamp::of(cache_socket_).mode != 0) {
    // Any request connects. If this one fails or gets no thread, the lookup connects for itself.
    std::ignore = catching([&] {
      connecting = std::async(std::launch::async, [cache = *cache_]() mutable {
        const cache::Key absent{.name = "none/0"};
        std::ignore = cache.contains({&absent, 1});
      });
    });
  }
  return connecting;
}

Result<Artifact> Builder::fetch(const BuildPlan& plan, BuildPriority priority,
                                const WaitLimit& wait_limit) {
  STOKER_TRY(wait_limit.check());
  // First ask the cache. Errors and unreadable values count as misses, unless the user interrupted.
  if (cache_) {
    if (const auto found = cache_->get(cache_key_of(plan.spec, plan.headers, plan.libraries));
        found.hit()) {
      if (auto artifact = artifact_from(plan, found.value)) {
        return artifact;
      }
    } else if (found.error && found.error->code == Code::kCancelled) {
      return *found.error;
    }
  }
  // Then ask the pool, which also stores what it builds.
  auto built = pool_ ? from_pool(**pool_, plan, priority, wait_limit) : pool_.error();
  if (built || built.error().code == Code::kCompileError ||
      built.error().code == Code::kCancelled) {
    return built;
  }
  // The pool could not build it, so the caller should, if there is still time.
  STOKER_TRY(wait_limit.check());
  Artifact artifact;
  artifact.origin = BuildOrigin::kLocal;
  artifact.reason = built.error().message;
  return artifact;
}

Status Builder::precompile(BuildPlan plan) {
  if (!pool_) {
    return pool_.error();
  }
  plan.spec.headers_only = true;
  STOKER_TRY((*pool_)->build(plan, BuildPriority::kLow, {}));
  return {};
}

bool Builder::saw_cache_trouble() const {
  return !cache_ || cache_->counters().errors + cache_->counters().timeouts > 0;
}

}  // namespace stoker::compile
