#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "common/fd.h"
#include "stoker/cache.h"
#include "tests/cpp/cache_service/samples.h"
#include "tests/cpp/support/expect.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker::cache {
namespace {

using testing::eventually;
using testing::must;

const Key kKey{"kernel/1"};  // NOLINT(bugprone-throwing-static-initialization)

/// Another process that takes the lease on `kKey` and never builds.
class Builder {
 public:
  explicit Builder(Client& client) {
    const Pipe ready = must(make_pipe());
    pid_ = fork();
    if (pid_ == 0) {
      const Claim claim = client.get_or_lease(kKey);
      if (claim.lease && write_all(ready.write.get(), bytes_of("!"))) {
        pause();
      }
      _exit(1);
    }
    EXPECT_TRUE(wait_readable(ready.read.get(), Deadline::after(30s)));
  }
  ~Builder() {
    signal(SIGKILL);
    waitpid(pid_, nullptr, 0);
  }
  void signal(int number) const { kill(pid_, number); }

 private:
  pid_t pid_ = 0;
};

struct Cache {
  explicit Cache(std::string_view config = "lease_timeout = \"1 h\"")
      : stack(fmt::format("[cache]\n{}\n", config)) {}

  std::future<Claim> wait_for_key() {
    return std::async(std::launch::async, [this] { return client.get_or_lease(kKey, 60s); });
  }
  bool has_waiters(int count) const {
    return eventually(
        [&] { return stack.metric(Daemon::kCache, "stoker_cache_lease_waiters") == count; });
  }

  testing::TestStack stack;
  Client client = must(Client::open(stack.stack(), {.timeout = 60s}));
};

TEST(CacheLease, EightClientsThatMissTogetherBuildOnce) {
  Cache cache;
  std::atomic<int> builds = 0;
  std::vector<std::future<std::string>> ranks;
  ranks.reserve(8);
  for (int i = 0; i < 8; ++i) {
    ranks.push_back(std::async(std::launch::async, [&] {
      Client own = must(Client::open(cache.stack.stack(), {.timeout = 60s}));
      const Claim claim = own.get_or_lease(kKey);
      if (claim.lookup.hit()) {
        return claim.lookup.value;
      }
      ++builds;
      EXPECT_TRUE(cache.has_waiters(7));
      must(own.put({kKey, "built"}));
      return std::string("built");
    }));
  }
  for (auto& rank : ranks) {
    EXPECT_EQ(rank.get(), "built");
  }
  EXPECT_EQ(builds, 1);
  EXPECT_EQ(cache.stack.metric(Daemon::kCache, "stoker_cache_lookups_total{result=\"miss\"}"), 1);
  EXPECT_EQ(cache.stack.metric(Daemon::kCache, "stoker_cache_lookups_total{result=\"hit\"}"), 7);
}

TEST(CacheLease, AKilledBuilderIsReplacedByExactlyOneWaiter) {
  Cache cache;
  const Builder builder(cache.client);
  auto first = cache.wait_for_key();
  auto second = cache.wait_for_key();
  ASSERT_TRUE(cache.has_waiters(2));
  builder.signal(SIGKILL);

  const auto ready = [](auto& future) { return future.wait_for(0s) == std::future_status::ready; };
  ASSERT_TRUE(eventually([&] { return ready(first) || ready(second); }));
  if (!ready(first)) {
    std::swap(first, second);
  }
  const Claim heir = first.get();
  EXPECT_TRUE(heir.lease);
  must(cache.client.put({kKey, "built"}));
  EXPECT_EQ(second.get().lookup.value, "built");
}

TEST(CacheLease, ALiveBuilderIsAwaitedPastEveryTimeoutAndAStoppedOneIsNot) {
  Cache cache("lease_timeout = \"1 s\"");
  const Builder builder(cache.client);
  Client waiter = must(Client::open(cache.stack.stack(), {.timeout = 1s}));
  const Claim patient = waiter.get_or_lease(kKey, 3s);
  EXPECT_EQ(patient.lookup.outcome, Outcome::kMiss);
  EXPECT_FALSE(patient.lease);

  builder.signal(SIGSTOP);
  EXPECT_TRUE(cache.wait_for_key().get().lease);
}

TEST(CacheLease, AFailedBuildPassesTheLeaseOn) {
  Cache cache;
  Claim claim = cache.client.get_or_lease(kKey);
  auto waiter = cache.wait_for_key();
  ASSERT_TRUE(cache.has_waiters(1));
  claim.lease.release();
  EXPECT_TRUE(waiter.get().lease);
}

TEST(CacheLease, WaitersDoNotTakeTurnsOnAValueThatCannotBeStored) {
  Cache cache("size_cap = \"16 MiB\"");
  const Claim claim = cache.client.get_or_lease(kKey);
  const std::string too_large = noise(1, 14 << 20);
  auto first = cache.wait_for_key();
  auto second = cache.wait_for_key();
  ASSERT_TRUE(cache.has_waiters(2));
  EXPECT_FALSE(cache.client.put({kKey, too_large}));
  const Claim one = first.get();
  const Claim other = second.get();
  for (const Claim* waited : {&one, &other}) {
    EXPECT_EQ(waited->lookup.outcome, Outcome::kMiss);
    EXPECT_FALSE(waited->lease);
  }
}

TEST(CacheLease, AForkedChildsExitLeavesItsParentsLease) {
#if defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "ThreadSanitizer cannot start a thread after a fork of several";
#endif
  Cache cache;
  Claim claim = cache.client.get_or_lease(kKey);
  const pid_t child = fork();
  if (child == 0) {
    const bool connected = cache.client.get(kKey).outcome == Outcome::kMiss;
    claim.lease.release();
    _exit(connected && !cache.client.get_or_lease(kKey, 0s).lease ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_FALSE(cache.client.get_or_lease(kKey, 0s).lease);
}

TEST(CacheLease, WaitersSurviveTheDaemonsDeath) {
  Cache cache;
  const Builder builder(cache.client);
  auto waiter = cache.wait_for_key();
  ASSERT_TRUE(cache.has_waiters(1));
  cache.stack.kill(Daemon::kCache);
  EXPECT_TRUE(waiter.get().lease);
}

}  // namespace
}  // namespace stoker::cache
