#include <sys/wait.h>

#include <barrier>
#include <set>

#include "services/client/cache/transfer.h"
#include "services/stack/connect.h"
#include "tests/cpp/cache_service/samples.h"
#include "tests/cpp/support/expect.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker::cache {
namespace {

using testing::fails;
using testing::must;

class CacheClient : public ::testing::Test {
 protected:
  Client open(const std::string& space = "default") const {
    return must(Client::open(stack.stack(), {.space = space, .timeout = 60s}));
  }
  double lookups(std::string_view result) const {
    return stack.metric(Daemon::kCache,
                        fmt::format("stoker_cache_lookups_total{{result=\"{}\"}}", result));
  }

  testing::TestStack stack;
  Client client = open();
};

TEST_F(CacheClient, ValuesOfEverySizeComeBackExactly) {
  // The sizes lie on both sides of each limit that changes how a value travels or is stored: those
  // of
  // an embedded value, a message, the reused transfer buffer and an RPC body.
  const std::vector<std::size_t> sizes{0, 1, 512, 513, 512 << 10, (512 << 10) + 1, 70 << 20};
  std::vector<std::string> values;
  std::vector<Key> keys;
  for (const std::size_t size : sizes) {
    for (const std::string& value : {noise(size, size), std::string(size, 'a')}) {
      keys.push_back({fmt::format("size/{}", keys.size())});
      values.push_back(value);
      must(client.put({keys.back(), value}));
    }
  }
  const auto found = client.get(keys);
  for (std::size_t i = 0; i < keys.size(); ++i) {
    EXPECT_TRUE(found[i].hit() && found[i].value == values[i]) << values[i].size();
  }
  EXPECT_EQ(lookups("hit"), keys.size());
}

TEST_F(CacheClient, BatchesOfAnyLengthKeepTheirOrder) {
  std::vector<std::string> values;
  std::vector<Key> keys;
  std::vector<Item> items;
  values.reserve(3000);
  for (std::size_t i = 0; i < 3000; ++i) {
    keys.push_back({fmt::format("k/{}", i)});
    values.push_back(noise(i, i * 7 % 5000));
    if (i % 3 != 0) {
      items.push_back({keys[i], values[i]});
    }
  }
  EXPECT_EQ(must(client.put(items)).size(), 2000);
  const auto found = client.get(keys);
  const auto present = must(client.contains(keys));
  for (std::size_t i = 0; i < keys.size(); ++i) {
    ASSERT_EQ(found[i].outcome, i % 3 != 0 ? Outcome::kHit : Outcome::kMiss);
    ASSERT_EQ(found[i].value, i % 3 != 0 ? values[i] : "");
    ASSERT_EQ(present[i], i % 3 != 0);
  }
  EXPECT_EQ(lookups("hit"), 2000);
  EXPECT_EQ(lookups("miss"), 1000);
  EXPECT_EQ(lookups("error"), 0);
  EXPECT_EQ(client.counters().hits, 2000);
  EXPECT_EQ(client.counters().misses, 1000);
}

TEST_F(CacheClient, FuturesOwnTheirValues) {
  std::string value = "first";
  const std::vector<Item> items{{.key = {"a/1"}, .value = value, .cost = 1500ms}};
  auto stored = client.put_async(items);
  value = "later";
  must(stored.get());
  const auto found = client.get_async({{"a/1"}, {"a/2"}}).get();
  EXPECT_EQ(found.at(0).value, "first");
  EXPECT_EQ(found.at(0).cost, 1500ms);
  EXPECT_EQ(found.at(1).outcome, Outcome::kMiss);
}

TEST_F(CacheClient, RacingWritersAllGetOneWinnerAndSoDoLaterRuns) {
  constexpr int kWriters = 8;
  std::vector<std::string> kept;
  for (int round = 0; round < 20; ++round) {
    std::barrier start(kWriters);
    std::vector<std::future<std::string>> results;
    results.reserve(kWriters);
    for (int writer = 0; writer < kWriters; ++writer) {
      results.push_back(std::async(std::launch::async, [&, writer] {
        const std::string mine = noise(round * kWriters + writer, 2000);
        start.arrive_and_wait();
        return must(client.put({{fmt::format("tune/{}", round)}, mine})).winner.value_or(mine);
      }));
    }
    std::set<std::string> seen;
    for (auto& result : results) {
      seen.insert(result.get());
    }
    ASSERT_EQ(seen.size(), 1);
    kept.push_back(*seen.begin());
  }
  stack.kill(Daemon::kCache);
  for (int round = 0; round < 20; ++round) {
    const Key key{fmt::format("tune/{}", round)};
    EXPECT_EQ(must(client.put({key, "a later winner"})).winner, kept[round]);
    EXPECT_EQ(client.get(key).value, kept[round]);
  }
}

TEST_F(CacheClient, ReplacingChangesTheValueAndAnEqualOneHasNoWinner) {
  must(client.put({{"list/a"}, "one"}));
  EXPECT_FALSE(must(client.put({{"list/a"}, "one"})).winner);
  EXPECT_FALSE(must(client.put({{"list/a"}, "two", PutMode::kReplace})).winner);
  EXPECT_EQ(client.get(Key{"list/a"}).value, "two");
}

TEST_F(CacheClient, NamespacesDoNotSeeEachOther) {
  must(open("a").put({{"b:c"}, "in a"}));
  EXPECT_EQ(open("a").get(Key{"b:c"}).value, "in a");
  EXPECT_EQ(client.get(Key{"b:c"}).outcome, Outcome::kMiss);
  EXPECT_TRUE(fails(Client::open(stack.stack(), {.space = "a:b"}), Code::kInvalidArgument, "a:b"));
}

TEST_F(CacheClient, ABadKeyFailsAloneAndIsNotAMiss) {
  must(client.put({{std::string(kMaxKeySize, 'k')}, "v"}));
  const std::vector<Key> keys{
      {""}, {std::string(kMaxKeySize, 'k')}, {std::string(kMaxKeySize + 1, 'k')}};
  const auto found = client.get(keys);
  EXPECT_EQ(found[0].outcome, Outcome::kError);
  EXPECT_EQ(found[1].value, "v");
  EXPECT_EQ(found[2].error.value_or(Error{}).code, Code::kInvalidArgument);
  EXPECT_TRUE(fails(client.put({keys[2], "v"}), Code::kInvalidArgument, "1025 bytes"));
}

TEST_F(CacheClient, KeysFromFieldsTellEveryChangeApart) {
  const std::set<std::string> names{Key::from_fields("k", {{"a", "1"}, {"b", "2"}}).name,
                                    Key::from_fields("k", {{"b", "2"}, {"a", "1"}}).name,
                                    Key::from_fields("k", {{"a1", ""}, {"b", "2"}}).name,
                                    Key::from_fields("j", {{"a", "1"}, {"b", "2"}}).name};
  EXPECT_EQ(names.size(), 4);
  const Key huge = Key::from_fields("k", std::vector<Field>(5000, {"h", std::string(2000, 'x')}));
  must(client.put({huge, "v"}));
  EXPECT_EQ(client.get(huge).value, "v");
}

TEST_F(CacheClient, AForkedChildDoesNotShareItsParentsBuffer) {
#if defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "ThreadSanitizer cannot start a thread after a fork of several";
#endif
  const std::string ours = noise(1, 2 << 20);
  const std::string theirs = noise(2, 2 << 20);
  must(client.put({{"v/ours"}, ours}));
  must(client.put({{"v/theirs"}, theirs}));
  const auto always = [&](const char* name, const std::string& value) {
    bool same = true;
    for (int i = 0; i < 50; ++i) {
      same = same && client.get(Key{name}).value == value;
    }
    return same;
  };
  const pid_t child = fork();
  if (child == 0) {
    _exit(always("v/theirs", theirs) ? 0 : 1);
  }
  EXPECT_TRUE(always("v/ours", ours));
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(CacheClient, MalformedRequestsGetTypedErrorsAndTheDaemonCarriesOn) {
  rpc::Channel channel(must(channel_options(stack.stack(), Daemon::kCache)));
  const auto put = [&](const KeyView& key, std::uint64_t offset, std::uint64_t size, Fd memory) {
    rpc::Request<schema::CachePut> request;
    auto item = request->initItems(1)[0];
    write_key(key, item.initKey());
    item.initValue().setOffset(offset);
    item.getValue().setSize(size);
    if (memory) {
      request.attach(std::move(memory));
    }
    return channel.call<schema::CachePut>(request, Deadline::after(60s));
  };
  const auto page = must(SharedMemory::create("test", kibibytes(4)));
  const auto memory = [&] { return must(duplicate(page.descriptor())); };
  const KeyView key{"default", "k"};
  const pid_t daemon = stack.pid(Daemon::kCache);

  EXPECT_TRUE(fails(put(key, 0, 1, {}), Code::kInvalidArgument, "neither"));
  EXPECT_TRUE(fails(put(key, 0, 1, must(make_pipe()).read), Code::kInvalidArgument, "memfd"));
  EXPECT_TRUE(fails(put(key, 4096, 1, memory()), Code::kInvalidArgument, "outside"));
  EXPECT_TRUE(fails(put(key, ~0ULL, 2, memory()), Code::kInvalidArgument, "outside"));
  EXPECT_TRUE(fails(put(key, 0, kMaxValueSize + 1, memory()), Code::kInvalidArgument, "at most"));
  EXPECT_TRUE(fails(put({"", "k"}, 0, 1, memory()), Code::kInvalidArgument, "namespace"));
  EXPECT_TRUE(fails(put({"default", "k", "xy"}, 0, 1, memory()), Code::kInvalidArgument, "fields"));
  rpc::Request<schema::CacheGet> many;
  many->initKeys(kMaxBatch + 1);
  EXPECT_TRUE(fails(channel.call<schema::CacheGet>(many, Deadline::after(60s)),
                    Code::kInvalidArgument, "1025 keys"));

  EXPECT_EQ(client.get(Key{"k"}).outcome, Outcome::kMiss);
  must(put(key, 0, 4096, memory()));
  EXPECT_EQ(stack.pid(Daemon::kCache), daemon);
}

}  // namespace
}  // namespace stoker::cache
