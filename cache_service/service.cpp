#include "cache_service/service.h"

#include <malloc.h>

#include <algorithm>
#include <atomic>

#include "cache_service/leases.h"
#include "cache_service/requests.h"
#include "common/resources.h"
#include "common/thread_pool.h"
#include "services/client/cache/breaker.h"
#include "services/host/log.h"

namespace stoker::cache {
namespace {

constexpr Bytes kSmallestCap = mebibytes(16);
constexpr Duration kLeaseTick = 100ms;
constexpr std::size_t kMostQueued = 4096;

/// Threads for one class of request, so that no class waits behind another.
struct Lane {
  explicit Lane(std::size_t threads) : pool(threads) {}
  std::atomic<std::size_t> queued = 0;
  ThreadPool pool;
};

schema::CacheLease::Outcome outcome_of(Leases::Answer answer) {
  using Outcome = schema::CacheLease::Outcome;
  if (answer == Leases::Answer::kGranted) {
    return Outcome::GRANTED;
  }
  return answer == Leases::Answer::kAgain ? Outcome::AGAIN : Outcome::DECLINED;
}

/// The daemon once its store is open.
class Running {
 public:
  Running(const host::Context& context, Duration lease_term)
      : context_(context), meters_(context.metrics), leases_(context.clock, lease_term) {}

  Status start(const Path& directory, Bytes size_cap) {
    STOKER_ASSIGN(keeper_, StoreKeeper::open({
                               .directory = directory,
                               .size_cap = size_cap,
                               .files = context_.files,
                               .clock = context_.clock,
                               .on_removal = std::bind_front(&Running::note_removal, this),
                               .on_rebuild = [this] { meters_.rebuilds.Increment(); },
                           }));
    route<schema::CacheGet>(readers_);
    route<schema::CacheContains>(readers_);
    route<schema::CachePut>(writers_);
    route<schema::CacheStats>(readers_);
    route<schema::CacheList>(operators_);
    route<schema::CacheSweep>(operators_);
    route<schema::CacheSync>(operators_);
    route<schema::CacheExplain>(operators_);
    serve_leases();
    measure();
    context_.loop.every(1s, [this] { submit(operators_, [this] { measure(); }); });
    // Whatever made clients keep away was the trouble of an earlier daemon.
    Breaker(context_.home.endpoint(Daemon::kCache), context_.files, context_.clock).reset();
    return {};
  }

  void configure(Bytes size_cap, Duration lease_term) {
    keeper_->set_size_cap(size_cap);
    leases_.set_term(lease_term);
  }

  void drain(const std::function<void()>& done) {
    writers_.pool.submit([this, done] {
      keeper_->interrupt();
      if (const auto store = keeper_->read()) {
        (void)(*store)->database().sync();
      }
      done();
    });
  }

  const StoreKeeper& keeper() const { return *keeper_; }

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
  void route(Lane& lane) {
    context_.server.handle<Method>([this, &lane](const rpc::Call<Method>& call) {
      if (!submit(lane, [this, call] { answer(call); })) {
        call.fail(fail(Code::kOverloaded, "stoker-cache has {} requests queued; try again later",
                       kMostQueued));
      }
    });
  }

  Backend backend() { return {*keeper_, misses_, meters_, context_.clock}; }

  template <class Method>
  void answer(const rpc::Call<Method>& call) {
    if (!call.abandoned()) {
      call.finish(serve(backend(), call));
    }
  }

  /// A value is worth storing even if its writer has stopped waiting.
  void answer(const rpc::Call<schema::CachePut>& call) {
    auto reply = serve(backend(), call);
    // After a failure, waiters would only take turns to build what cannot be stored.
    const auto verdict = reply ? Leases::Answer::kAgain : Leases::Answer::kDeclined;
    context_.loop.post([this, call, verdict] {
      for (const auto item : call.request().getItems()) {
        if (leases_.held() == 0) {
          break;
        }
        leases_.settle(address_of(read_key(item.getKey())), verdict);
      }
      measure_leases();
    });
    call.finish(std::move(reply));
  }

  void serve_leases() {
    rpc::Server& server = context_.server;
    server.handle<schema::CacheLease>(std::bind_front(&Running::ask_lease, this));
    server.handle<schema::CacheRenew>([this](const rpc::Call<schema::CacheRenew>& call) {
      leases_.renew(address_of(read_key(call.request().getKey())), call.request().getToken());
      call.reply();
    });
    server.handle<schema::CacheRelease>([this](const rpc::Call<schema::CacheRelease>& call) {
      leases_.release(address_of(read_key(call.request().getKey())), call.request().getToken());
      measure_leases();
      call.reply();
    });
    server.on_session_end([this](const rpc::Peer& peer) { leases_.end_session(peer.session); });
  }

  void ask_lease(const rpc::Call<schema::CacheLease>& call) {
    const KeyView key = read_key(call.request().getKey());
    if (const Status valid = check_key(key); !valid) {
      call.fail(valid.error());
      return;
    }
    const auto renewal = std::chrono::duration_cast<std::chrono::milliseconds>(leases_.term() / 4);
    const auto reply_with = [call, renewal](Leases::Answer answer) {
      rpc::Call<schema::CacheLease>::Reply reply;
      reply->setOutcome(outcome_of(answer));
      reply->setRenewMillis(static_cast<std::uint32_t>(renewal.count()));
      call.reply(std::move(reply));
    };
    if (!keeper_->health()) {
      reply_with(Leases::Answer::kDeclined);
      return;
    }
    leases_.ask(address_of(key), {call.peer().session, call.request().getToken(), reply_with},
                std::chrono::milliseconds(call.request().getWaitMillis()));
    measure_leases();
    watch_leases();
  }

  /// Ticks only while there are leases, so that an idle daemon sleeps.
  void watch_leases() {
    if (watching_leases_ || leases_.held() == 0) {
      return;
    }
    watching_leases_ = true;
    context_.loop.after(kLeaseTick, [this] {
      watching_leases_ = false;
      leases_.expire();
      measure_leases();
      watch_leases();
    });
  }

  void note_removal(std::string_view address, Removal why) {
    misses_.note_removal(address, why);
    if (why == Removal::kEvicted) {
      meters_.evictions.Increment();
    } else if (why == Removal::kCorrupt) {
      meters_.corrupt_entries.Increment();
      log::warning("the entry {} failed its digest and was removed", address);
    }
  }

  void measure_leases() {
    meters_.leases.Set(static_cast<double>(leases_.held()));
    meters_.waiters.Set(static_cast<double>(leases_.waiting()));
  }

  void measure() {
    if (const auto store = keeper_->read()) {
      const Totals totals = (*store)->totals();
      meters_.entries.Set(static_cast<double>(totals.entries));
      meters_.stored_bytes.Set(static_cast<double>(totals.stored_size.count));
    }
    meters_.disk_bytes.Set(static_cast<double>(keeper_->disk_usage().count));
    meters_.cap_bytes.Set(static_cast<double>(keeper_->size_cap().count));
  }

  const host::Context context_;
  Meters meters_;
  MissLog misses_;
  Leases leases_;
  bool watching_leases_ = false;
  std::unique_ptr<StoreKeeper> keeper_;
  // Last, so that their work ends before anything that it uses.
  Lane readers_{std::clamp<std::size_t>(usable_cpus(), 4, 16)};
  Lane writers_{std::clamp<std::size_t>(usable_cpus() / 2, 2, 4)};
  Lane operators_{2};
};

class CacheService final : public host::Service {
 public:
  void declare(host::Settings& settings) override {
    settings.add("directory", directory_,
                 "Where the store is kept, if not in the home; read only at start");
    settings.add("size_cap", size_cap_, kSmallestCap, "The disk space that the store may take");
    settings.add("lease_timeout", lease_timeout_, 1s, 1h,
                 "How long a stopped builder keeps its lease; a dead one loses it at once");
  }

  Status start(const host::Context& context) override {
    // By default each large value would pass through fresh pages, which cost more than its read.
    mallopt(M_MMAP_THRESHOLD, 16 << 20);
    mallopt(M_TRIM_THRESHOLD, 32 << 20);
    running_ = std::make_unique<Running>(context, lease_timeout_);
    return running_->start(
        directory_.empty() ? context.home.data_directory(Daemon::kCache) : directory_, size_cap_);
  }

  void reload() override { running_->configure(size_cap_, lease_timeout_); }
  void drain(const std::function<void()>& done) override { running_->drain(done); }
  bool busy() const override { return running_->keeper().salvaging(); }
  Status health() const override { return running_->keeper().health(); }

 private:
  Path directory_;
  Bytes size_cap_ = gibibytes(10);
  Duration lease_timeout_ = 10s;
  std::unique_ptr<Running> running_;
};

}  // namespace

std::unique_ptr<host::Service> make_service() { return std::make_unique<CacheService>(); }

}  // namespace stoker::cache
