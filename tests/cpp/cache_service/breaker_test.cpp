#include <atomic>
#include <csignal>

#include "services/client/cache/connection.h"
#include "services/rpc/server.h"
#include "services/schema/cache.capnp.h"
#include "services/stack/circuit_breaker.h"
#include "stoker/cache.h"
#include "tests/cpp/support/expect.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker::cache {
namespace {

using testing::eventually;
using testing::fails;
using testing::must;
enum class Verdict : std::uint8_t { kCall, kSkip, kProbe };

/// What the breaker does with a call while the daemon answers no probe.
Verdict verdict_of(CircuitBreaker& breaker) {
  Verdict refusal = Verdict::kSkip;
  const bool admitted = breaker.admit([&] {
    refusal = Verdict::kProbe;
    return false;
  });
  return admitted ? Verdict::kCall : refusal;
}

struct ManualClock final : Clock {
  Instant now() const override { return time; }
  WallTime wall() const override { return {}; }
  Instant time{1000s};
};

/// Stands where a stack's cache would, takes requests and never answers them.
class MuteCache {
 public:
  enum class Lookups : std::uint8_t { kHang, kMiss };

  explicit MuteCache(const Home& home, Lookups mode = Lookups::kHang) {
    must(home.create());
    server_.handle<schema::CacheGet>([this, mode](const rpc::Call<schema::CacheGet>& call) {
      lookups += call.request().getKeys().size();
      if (mode == Lookups::kHang) {
        held_.push_back(call);
        return;
      }
      rpc::Call<schema::CacheGet>::Reply reply;
      reply->initFound(call.request().getKeys().size());
      call.reply(std::move(reply));
    });
    server_.handle<schema::CachePut>([this](const rpc::Call<schema::CachePut>& call) {
      ++(call.request().getItems().size() == 0 ? probes : puts);
      held_puts_.push_back(call);
    });
    must(server_.listen(home.endpoint(Daemon::kCache)));
    thread_ = std::jthread([this] { loop_->run(); });
  }
  ~MuteCache() { loop_->stop(); }

  std::atomic<std::size_t> lookups = 0;
  std::atomic<std::size_t> puts = 0;
  std::atomic<std::size_t> probes = 0;

 private:
  std::unique_ptr<EventLoop> loop_ = must(EventLoop::create());
  rpc::Server server_{*loop_};
  std::vector<rpc::Call<schema::CacheGet>> held_;
  std::vector<rpc::Call<schema::CachePut>> held_puts_;
  std::jthread thread_;
};

TEST(CacheBreaker, PausesDoubleUpToAMinuteAndOneClientProbesEach) {
  const testing::TempDir folder;
  ManualClock clock;
  CircuitBreaker one({folder.path(), "cache"}, Connection::kPauses, local_file_system(), clock);
  CircuitBreaker other({folder.path(), "cache"}, Connection::kPauses, local_file_system(), clock);
  EXPECT_EQ(verdict_of(other), Verdict::kCall);
  one.trip();
  for (const auto pause : {1s, 2s, 4s, 8s, 16s, 32s, 60s, 60s}) {
    clock.time += pause - 1ms;
    EXPECT_EQ(verdict_of(other), Verdict::kSkip);
    clock.time += 1ms;
    EXPECT_EQ(verdict_of(other), Verdict::kProbe);
    EXPECT_EQ(verdict_of(one), Verdict::kSkip);
  }
  clock.time += 60s;
  EXPECT_TRUE(other.admit([] { return true; }));
  EXPECT_EQ(verdict_of(one), Verdict::kCall);
}

TEST(CacheBreaker, PausesStayTheSameIfTheFirstIsTheLongest) {
  const testing::TempDir folder;
  ManualClock clock;
  CircuitBreaker breaker({folder.path(), "compile"}, {5s, 5s}, local_file_system(), clock);
  breaker.trip();
  for (int pause = 0; pause < 3; ++pause) {
    clock.time += 5s - 1ms;
    EXPECT_EQ(verdict_of(breaker), Verdict::kSkip);
    clock.time += 1ms;
    EXPECT_EQ(verdict_of(breaker), Verdict::kProbe);
  }
}

TEST(CacheBreaker, StateFromAnEarlierBootOrGarbageCostsOneProbe) {
  const testing::TempDir folder;
  ManualClock clock;
  CircuitBreaker breaker({folder.path(), "cache"}, Connection::kPauses, local_file_system(), clock);
  breaker.trip();
  clock.time = Instant(5s);
  EXPECT_EQ(verdict_of(breaker), Verdict::kProbe);
  folder.write("cache.breaker", "not a record at all");
  EXPECT_EQ(verdict_of(breaker), Verdict::kProbe);
}

TEST(CacheBreaker, WorksAloneWhereItsFileCannotBeWritten) {
  const testing::TempDir folder;
  ManualClock clock;
  CircuitBreaker breaker({folder.path() / "missing", "cache"}, Connection::kPauses,
                         local_file_system(), clock);
  breaker.trip();
  EXPECT_EQ(verdict_of(breaker), Verdict::kSkip);
  clock.time += 1s;
  EXPECT_TRUE(breaker.admit([] { return true; }));
  EXPECT_EQ(verdict_of(breaker), Verdict::kCall);
}

TEST(CacheBreaker, AHundredNewClientsOfAMuteCacheWaitOutOneDeadline) {
  const testing::TestStack stack;
  const MuteCache mute(stack.home());
  Counters total;
  for (int i = 0; i < 100; ++i) {
    Client client = must(Client::open(stack.stack(), {.timeout = 500ms}));
    const Claim claim = client.get_or_lease({"kernel/1"});
    EXPECT_FALSE(claim.lease);
    EXPECT_TRUE(fails(client.put({{"kernel/1"}, "built locally"}), Code::kUnavailable));
    total.misses += client.counters().misses;
    total.errors += client.counters().errors;
    total.timeouts += client.counters().timeouts;
  }
  EXPECT_EQ(total.timeouts, 1);
  EXPECT_EQ(total.errors, 99);
  EXPECT_EQ(total.misses, 0);
  EXPECT_TRUE(eventually([&] { return mute.lookups == 1; }));
}

TEST(CacheBreaker, ACacheThatHangsOnlyOnWritesIsWaitedForOnce) {
  const testing::TestStack stack;
  const MuteCache mute(stack.home(), MuteCache::Lookups::kMiss);
  Client client = must(Client::open(stack.stack(), {.timeout = 500ms}));
  EXPECT_TRUE(eventually([&] {
    EXPECT_FALSE(client.put({{"kernel/1"}, "built locally"}));
    return mute.probes > 0 || mute.puts > 1;
  }));
  EXPECT_EQ(mute.puts, 1);
}

TEST(CacheBreaker, AStoppedCacheTimesOutAndIsUsedAgainWhenItGoesOn) {
  const testing::TestStack stack;
  const Key key{"kernel/1"};
  must(must(Client::open(stack.stack(), {.timeout = 60s})).put({key, "value"}));
  const pid_t daemon = stack.pid(Daemon::kCache);
  Client client = must(Client::open(stack.stack(), {.timeout = 300ms}));

  kill(daemon, SIGSTOP);
  EXPECT_EQ(client.get(key).outcome, Outcome::kTimeout);
  EXPECT_EQ(client.get(key).outcome, Outcome::kError);
  kill(daemon, SIGCONT);
  EXPECT_TRUE(eventually([&] { return client.get(key).value == "value"; }));
}

TEST(CacheBreaker, ANewDaemonEndsThePause) {
  const testing::TestStack stack;
  must(stack.home().create());
  const ManualClock clock;
  CircuitBreaker breaker(stack.home().endpoint(Daemon::kCache), Connection::kPauses,
                         local_file_system(), clock);
  breaker.trip();
  ASSERT_EQ(verdict_of(breaker), Verdict::kSkip);
  stack.pid(Daemon::kCache);
  EXPECT_EQ(verdict_of(breaker), Verdict::kCall);
}

}  // namespace
}  // namespace stoker::cache
