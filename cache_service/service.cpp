#include "cache_service/service.h"

#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <new>

#include "cache_service/leases/lease_requests.h"
#include "cache_service/requests/requests.h"
#include "cache_service/store/rocksdb_memory.h"
#include "common/catching.h"
#include "common/resources.h"
#include "common/thread_pool.h"
#include "services/host/log.h"
#include "services/host/trace.h"
#include "services/object_store/url.h"
#include "services/stack/circuit_breaker.h"
#include "services/stack/connect.h"

namespace stoker::cache {
namespace {

constexpr Bytes kSmallestCap = mebibytes(16);
constexpr Duration kLongestReadThrough = 8s;
constexpr Duration kLongestFlush = 20s;
constexpr std::size_t kMostQueued = 4096;

/// Threads for one class of request, so that no class waits behind another.
struct Lane {
  explicit Lane(std::size_t threads) : pool(threads) {}
  std::atomic<std::size_t> queued = 0;
  ThreadPool pool;
};

/// A client on another host needs the right in the namespace of every key.
Status authorize(const rpc::Peer& peer, capnp::List<schema::CacheKey>::Reader keys) {
  for (const auto key : keys) {
    STOKER_TRY(peer.may(rpc::Right::kRead, rpc::view(key.getSpace())));
  }
  return {};
}

Status authorize(const rpc::Peer& peer, capnp::List<schema::CachePut::Item>::Reader items) {
  for (const auto item : items) {
    STOKER_TRY(peer.may(rpc::Right::kWrite, rpc::view(item.getKey().getSpace())));
    if (peer.remote() && item.getPin()) {
      return fail(Code::kPermissionDenied, "pinning is for the daemon's own host");
    }
  }
  return {};
}

/// The daemon once its store is open.
class Running {
 public:
  explicit Running(const host::Context& context) : context_(context), metrics_(context.metrics) {}

  Status start(const Path& directory, Bytes size_cap, Duration lease_term,
               const Tiers::Addresses& behind, rocksdb::Env* environment) {
    STOKER_ASSIGN(store_manager_, StoreManager::open({
                                      .directory = directory,
                                      .size_cap = size_cap,
                                      .files = context_.files,
                                      .clock = context_.clock,
                                      .on_removal = std::bind_front(&Running::note_removal, this),
                                      .on_rebuild = [this] { metrics_.rebuilds.Increment(); },
                                      .environment = environment,
                                  }));
    STOKER_ASSIGN(tiers_, Tiers::open(context_, *store_manager_, behind));
    leases_ = std::make_unique<LeaseRequests>(context_, request_context(), lease_term);
    route_lookup<schema::CacheGet>();
    route_lookup<schema::CacheContains>();
    route_put();
    route<schema::CacheStats>(readers_);
    route<schema::CacheList>(operators_);
    route<schema::CacheSweep>(operators_);
    route<schema::CacheSync>(operators_);
    route<schema::CacheExplain>(operators_);
    measure();
    context_.loop.every(1s, [this] { submit(operators_, [this] { measure(); }); });
    // Whatever made clients keep away was the trouble of an earlier daemon.
    CircuitBreaker(context_.home.endpoint(Daemon::kCache), context_.files, context_.clock).reset();
    return {};
  }

  void configure(Bytes size_cap, Duration lease_term) {
    store_manager_->set_size_cap(size_cap);
    leases_->set_term(lease_term);
  }

  void drain(const std::function<void()>& done) {
    writers_.pool.submit([this, done] {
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
  static bool submit(Lane& lane, std::function<void()> work) {
    if (lane.queued >= kMostQueued) {
      return false;
    }
    ++lane.queued;
    lane.pool.submit([&lane, work = std::move(work)] {
      --lane.queued;
      work();
    });
    return true;
  }

  template <class Method>
  static void submit(Lane& lane, const rpc::Call<Method>& call, std::function<void()> work) {
    const auto work_or_fail = [call, work = std::move(work)] {
      if (const Status worked = catching(work); !worked) {
        call.fail(worked.error());
      }
    };
    if (!submit(lane, work_or_fail)) {
      call.fail(fail(Code::kOverloaded, "stoker-cache has {} requests queued; try again later",
                     kMostQueued));
    }
  }

  template <class Method>
  void route(Lane& lane) {
    context_.server.handle<Method>([this, &lane](const rpc::Call<Method>& call) {
      submit(lane, call, [this, call] { answer(call); });
    });
  }

  template <class Method>
  void route_lookup() {
    context_.server.handle<Method>([this](const rpc::Call<Method>& call) {
      if (const Status allowed = authorize(call.peer(), call.request().getKeys()); !allowed) {
        call.fail(allowed.error());
      } else if (is_own(call.request())) {
        call.fail(fail(Code::kInvalidArgument, "cache.upstream is this very cache"));
      } else {
        submit(readers_, call, [this, call] { look_up(call); });
      }
    });
    context_.server.expose<Method>(rpc::Right::kRead);
  }

  void route_put() {
    context_.server.handle<schema::CachePut>([this](const rpc::Call<schema::CachePut>& call) {
      if (const Status allowed = authorize(call.peer(), call.request().getItems()); !allowed) {
        call.fail(allowed.error());
      } else {
        submit(writers_, call, [this, call] { answer(call); });
      }
    });
    context_.server.expose<schema::CachePut>(rpc::Right::kWrite);
  }

  bool is_own(schema::CacheGet::Request::Reader request) const {
    return tiers_->upstream() != nullptr && request.getOrigin() == tiers_->upstream()->origin();
  }
  static bool is_own(schema::CacheContains::Request::Reader /*request*/) { return false; }

  RequestContext request_context() {
    return {*store_manager_, *tiers_, misses_, metrics_, context_.clock};
  }

  /// Answers once the tiers have been asked for what is not here, or the caller is about to give
  /// up. What comes later is there for its next lookup.
  template <class Method>
  void look_up(const rpc::Call<Method>& call) {
    std::vector<TierEntry> wanted = tiers_->empty()
                                        ? std::vector<TierEntry>()
                                        : find_absent(request_context(), call.request().getKeys());
    if (wanted.empty()) {
      answer(call);
      return;
    }
    const auto resume = [this, held = std::make_shared<std::optional<rpc::Call<Method>>>(call)] {
      if (const auto taken = std::exchange(*held, std::nullopt)) {
        submit(readers_, *taken, [this, taken] { answer(*taken); });
      }
    };
    EventLoop& loop = context_.loop;
    loop.post(
        [&loop, resume, wait = std::min(call.deadline().remaining() / 4 * 3, kLongestReadThrough)] {
          loop.after(wait, resume);
        });
    tiers_->read_through(std::move(wanted), call.id(), [&loop, resume] { loop.post(resume); });
  }

  template <class Method>
  void answer(const rpc::Call<Method>& call) {
    if (!call.abandoned()) {
      const trace::Span span("serve", call.id());
      call.finish(serve(request_context(), call));
    }
  }

  /// A value is worth storing even if its writer has stopped waiting.
  void answer(const rpc::Call<schema::CachePut>& call) {
    const trace::Span span("store", call.id());
    auto reply = catching([&] { return serve(request_context(), call); });
    // After a failure, waiters would only take turns to build what cannot be stored.
    const auto verdict = reply ? LeaseTable::Outcome::kAgain : LeaseTable::Outcome::kDeclined;
    context_.loop.post([this, call, verdict] { leases_->finish(call.request(), verdict); });
    call.finish(std::move(reply));
  }

  void note_removal(std::string_view address, Removal why) {
    misses_.note_removal(address, why);
    if (why == Removal::kEvicted) {
      metrics_.evictions.Increment();
    } else if (why == Removal::kCorrupt) {
      metrics_.corrupt_entries.Increment();
      log::warning("the entry {} failed its digest and was removed", address);
    }
  }

  void measure() {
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
  // Last, so that their work ends before anything that it uses.
  Lane readers_{std::clamp<std::size_t>(usable_cpus(), 4, 16)};
  Lane writers_{std::clamp<std::size_t>(usable_cpus() / 2, 2, 4)};
  Lane operators_{2};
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
    // By default each large value would pass through fresh pages, which cost more than its read.
    mallopt(M_MMAP_THRESHOLD, 16 << 20);
    mallopt(M_TRIM_THRESHOLD, 32 << 20);
    std::set_new_handler(wait_for_memory_in_rocksdb);
    running_ = std::make_unique<Running>(context);
    return running_->start(
        directory_.empty() ? context.home.data_directory(Daemon::kCache) : directory_, size_cap_,
        lease_timeout_, behind_, environment_);
  }

  void reload() override { running_->configure(size_cap_, lease_timeout_); }
  void drain(const std::function<void()>& done) override { running_->drain(done); }
  bool busy() const override { return running_->busy(); }
  Status health() const override { return running_->health(); }

 private:
  rocksdb::Env* environment_;
  Path directory_;
  Bytes size_cap_ = gibibytes(10);
  Duration lease_timeout_ = 10s;
  Tiers::Addresses behind_;
  std::unique_ptr<Running> running_;
};

}  // namespace

std::unique_ptr<host::Service> make_service(rocksdb::Env* environment) {
  return std::make_unique<CacheService>(environment);
}

}  // namespace stoker::cache
