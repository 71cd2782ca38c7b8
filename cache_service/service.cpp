#include "cache_service/service.h"

#include <malloc.h>

#include <new>

#include "cache_service/job_metrics.h"
#include "cache_service/leases/lease_requests.h"
#include "cache_service/requests/request_router.h"
#include "cache_service/store/rocksdb_memory.h"
#include "common/catching.h"
#include "services/host/log.h"
#include "services/object_store/url.h"
#include "services/stack/circuit_breaker.h"
#include "services/stack/connect.h"

namespace stoker::cache {
namespace {

constexpr Bytes kSmallestCap = mebibytes(16);
/// How long a shutdown waits for new entries to reach the tiers.
constexpr Duration kLongestFlush = 20s;

/// Owns the parts of the daemon, which exist only once the settings are known and the store is
/// open.
class RunningCache {
 public:
  explicit RunningCache(const host::Context& context)
      : context_(context), metrics_(context.metrics) {}

  Status start(const Path& directory, Bytes size_cap, Duration lease_term,
               const Tiers::Addresses& behind, rocksdb::Env* environment) {
    STOKER_ASSIGN(store_manager_,
                  StoreManager::open({
                      .directory = directory,
                      .size_cap = size_cap,
                      .files = context_.files,
                      .clock = context_.clock,
                      .on_removal = std::bind_front(&RunningCache::note_removal, this),
                      .on_rebuild = [this] { metrics_.rebuilds.Increment(); },
                      .environment = environment,
                  }));
    STOKER_ASSIGN(tiers_, Tiers::open(context_, *store_manager_, behind));
    const RequestContext shared{*store_manager_, *tiers_, misses_, metrics_, context_.clock};
    leases_ = std::make_unique<LeaseRequests>(context_, shared, lease_term);
    router_ = std::make_unique<RequestRouter>(context_, shared, *leases_);
    update_gauges();
    context_.loop.every(1s, [this] { router_->run_in_background([this] { update_gauges(); }); });
    CircuitBreaker::clear(context_.home.endpoint(Daemon::kCache), context_.files);
    return {};
  }

  void configure(Bytes size_cap, Duration lease_term) {
    store_manager_->set_size_cap(size_cap);
    leases_->set_term(lease_term);
  }

  /// Before the daemon exits, sends new entries to the tiers and makes the store durable.
  void drain(const std::function<void()>& done) {
    router_->run_behind_puts([this, done] {
      run_or_report([this] {
        tiers_->flush(Deadline::after(kLongestFlush));
        store_manager_->interrupt();
        if (const auto store = store_manager_->read()) {
          (void)(*store)->database().sync();
        }
      });
      done();
    });
  }

  bool busy() const { return store_manager_->rebuilding() || tiers_->busy(); }
  Status health() const { return store_manager_->health(); }

 private:
  void note_removal(std::string_view address, Removal why) {
    misses_.note_removal(address, why);
    if (why == Removal::kEvicted) {
      metrics_.evictions.Increment();
    } else if (why == Removal::kCorrupt) {
      metrics_.corrupt_entries.Increment();
      log::warning("the entry {} failed its digest and was removed", address);
    }
  }

  void update_gauges() {
    if (const auto store = store_manager_->read()) {
      const Totals totals = (*store)->totals();
      metrics_.entries.Set(static_cast<double>(totals.entries));
      metrics_.stored_bytes.Set(static_cast<double>(totals.stored_size.count));
    }
    metrics_.disk_bytes.Set(static_cast<double>(store_manager_->disk_usage().count));
    metrics_.cap_bytes.Set(static_cast<double>(store_manager_->size_cap().count));
  }

  const host::Context context_;
  CacheMetrics metrics_;
  MissLog misses_;
  std::unique_ptr<StoreManager> store_manager_;
  std::unique_ptr<Tiers> tiers_;
  std::unique_ptr<LeaseRequests> leases_;
  /// Declared last, so that its threads end before anything that they use is destroyed.
  std::unique_ptr<RequestRouter> router_;
};

class CacheService final : public host::Service {
 public:
  explicit CacheService(rocksdb::Env* environment) : environment_(environment) {}

  void declare(host::Settings& settings) override {
    settings.add("directory", directory_, "Where the store is kept, if not in the home");
    settings.add("size_cap", size_cap_, kSmallestCap,
                 "The disk space that the store may take; at least 16 MiB");
    settings.add("lease_timeout", lease_timeout_, 1s, 1h,
                 "How long a stopped builder keeps its lease; a dead one loses it at once");
    settings.add_checked("upstream", behind_.upstream, check_remote_address,
                         "KEY@HOST:PORT of a cache to read through and write behind to");
    settings.add_checked(
        "object_store", behind_.object_store,
        [](std::string_view url) -> Status {
          STOKER_TRY(s3::Url::parse(url));
          return {};
        },
        "s3://BUCKET/PREFIX, as the last tier");
    settings.mark_start_only({"directory", "upstream", "object_store"});
  }

  Status start(const host::Context& context) override {
    // By default, malloc maps fresh pages for each large value and unmaps them afterwards. Faulting
    // those in takes longer than reading the value, so have malloc keep and reuse its memory.
    mallopt(M_MMAP_THRESHOLD, 16 << 20);
    mallopt(M_TRIM_THRESHOLD, 32 << 20);
    std::set_new_handler(wait_for_memory_in_rocksdb);
    jobs_ = std::make_unique<JobMetrics>(context);
    running_ = std::make_unique<RunningCache>(context);
    return running_->start(
        directory_.empty() ? context.home.data_directory(Daemon::kCache) : directory_, size_cap_,
        lease_timeout_, behind_, environment_);
  }

  void reload() override { running_->configure(size_cap_, lease_timeout_); }
  void drain(const std::function<void()>& done) override { running_->drain(done); }
  bool busy() const override { return running_->busy() || jobs_->has_live_jobs(); }
  Status health() const override { return running_->health(); }

 private:
  rocksdb::Env* environment_;
  Path directory_;
  Bytes size_cap_ = gibibytes(10);
  Duration lease_timeout_ = 10s;
  Tiers::Addresses behind_;
  std::unique_ptr<JobMetrics> jobs_;
  std::unique_ptr<RunningCache> running_;
};

}  // namespace

std::unique_ptr<host::Service> make_service(rocksdb::Env* environment) {
  return std::make_unique<CacheService>(environment);
}

}  // namespace stoker::cache
