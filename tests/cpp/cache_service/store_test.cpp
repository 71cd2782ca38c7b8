#include <future>
#include <map>
#include <random>

#include "tests/cpp/cache_service/store_fixture.h"

namespace stoker::cache {
namespace {

using testing::eventually;
using testing::fails;
using testing::must;
using CacheStore = StoreFixture;

constexpr std::size_t kMebibyte = 1 << 20;

TEST_F(CacheStore, EqualValuesAreStoredOnceUntilTheLastKeyGoes) {
  const std::string value = noise(1, kMebibyte);
  for (int i = 0; i < 40; ++i) {
    put(std::to_string(i), value);
  }
  EXPECT_EQ(store()->totals().value_size, mebibytes(40));
  EXPECT_LT(size_of_files(folder.path()), mebibytes(3));
  for (int i = 0; i < 39; ++i) {
    EXPECT_TRUE(must(store()->remove(address(std::to_string(i)), false)));
  }
  EXPECT_TRUE(get("39") == value);
  must(store()->remove(address("39"), false));
  EXPECT_EQ(store()->totals().stored_size, Bytes{});
}

TEST_F(CacheStore, AValueLargerThanTheCapFitsIfItCompresses) {
  const std::string zeros(40 * kMebibyte, '\0');
  put("zeros", zeros);
  EXPECT_LT(size_of_files(folder.path()), mebibytes(1));
  EXPECT_TRUE(fails(offer("noise", noise(1, 14 * kMebibyte)), Code::kOverloaded, "size_cap"));
  EXPECT_TRUE(get("zeros") == zeros);
}

TEST_F(CacheStore, TheEntryUnusedForLongestGoesFirstAcrossRestarts) {
  for (int i = 0; i < 12; ++i) {
    put(std::to_string(i), noise(i, kMebibyte));
  }
  store()->note_use(address("0"));
  reopen();
  store()->note_use(address("1"));
  put("new", noise(99, 2 * kMebibyte));
  for (int i = 0; i < 12; ++i) {
    EXPECT_EQ(get(std::to_string(i)).has_value(), i != 2 && i != 3) << i;
  }
}

TEST_F(CacheStore, EvictionFreesDiskEvenAroundSurvivors) {
  constexpr std::size_t kSize = 100'000;
  for (int i = 0; i < 1000; ++i) {
    put(std::to_string(i), noise(i, kSize));
    if (i % 15 == 0) {
      must(store()->set_pinned(address(std::to_string(i)), true));
    }
  }
  EXPECT_TRUE(eventually([&] { return size_of_files(folder.path()) <= kCap; }))
      << to_string(size_of_files(folder.path()));
  for (int i = 0; i < 1000; i += 15) {
    EXPECT_TRUE(get(std::to_string(i)) == noise(i, kSize));
  }
  EXPECT_TRUE(get("998") == noise(998, kSize));
  EXPECT_EQ(corrupt + rebuilds, 0);
}

TEST_F(CacheStore, FiftyThousandSmallValuesKeepToFewFilesAndTheCap) {
  std::size_t most_files = 0;
  for (int i = 0; i < 50'000; ++i) {
    put(fmt::format("kernel/{:064}", i), noise(i, 300 + i % 600));
    if (i % 500 == 0) {
      most_files = std::max(most_files, files_in(folder.path()).size());
      ASSERT_LE(store()->totals().stored_size, kCap);
    }
  }
  EXPECT_LT(most_files, 200);
  EXPECT_TRUE(eventually([&] { return size_of_files(folder.path()) <= kCap; }))
      << to_string(size_of_files(folder.path()));
  EXPECT_GT(store()->totals().entries, 10'000);
  EXPECT_EQ(store()->totals().entries + removed, 50'000);
}

TEST_F(CacheStore, ALoweredCapIsReachedWithoutAnyPut) {
  reopen(mebibytes(64));
  for (int i = 0; i < 40; ++i) {
    put(std::to_string(i), noise(i, kMebibyte));
  }
  EXPECT_GT(size_of_files(folder.path()), mebibytes(39));
  store_manager->set_size_cap(kCap);
  EXPECT_TRUE(eventually([&] { return size_of_files(folder.path()) <= kCap; }));
  EXPECT_TRUE(get("39").has_value());
}

TEST_F(CacheStore, APutThatPinsLeaveNoRoomForEvictsNothing) {
  put("pinned", noise(1, 10 * kMebibyte));
  must(store()->set_pinned(address("pinned"), true));
  put("small", "value");
  EXPECT_TRUE(fails(offer("large", noise(2, 5 * kMebibyte)), Code::kOverloaded, "unpin"));
  EXPECT_EQ(get("small"), "value");
  EXPECT_FALSE(must(store()->remove(address("pinned"), false)));

  must(store()->set_pinned(address("pinned"), false));
  put("large", noise(2, 5 * kMebibyte));
  EXPECT_FALSE(get("pinned").has_value());
}

TEST_F(CacheStore, ReadersRacingRemovalGetTheWholeValueOrAMiss) {
  const std::vector<std::string> values{noise(1, 20'000), noise(2, 30'000)};
  std::atomic<bool> done = false;
  std::atomic<int> hits = 0;
  const auto read = [&] {
    while (!done) {
      if (const auto value = get("key")) {
        EXPECT_TRUE(value == values[0] || value == values[1]);
        ++hits;
      }
    }
  };
  auto first = std::async(std::launch::async, read);
  auto second = std::async(std::launch::async, read);
  for (int i = 0; i < 600 || hits < 100; ++i) {
    put("key", values[i % 2], true);
    if (i % 200 == 199) {
      must(store_manager->wipe());
    } else if (i % 3 == 0) {
      must(store()->remove(address("key"), false));
    }
  }
  done = true;
  first.get();
  second.get();
  EXPECT_EQ(corrupt, 0);
}

TEST_F(CacheStore, RandomChangesMatchAModelAndLeaveNothingBehind) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  std::map<std::string, std::string> model;
  for (int step = 0; step < 4000; ++step) {
    const std::string name = std::to_string(random() % 50);
    const std::uint64_t seed = random() % 12;
    const std::string value = noise(seed, seed * 200);
    switch (random() % 6) {
      case 0:
        put(name, value, true);
        model[name] = value;
        break;
      case 1:
        EXPECT_EQ(put(name, value) == Store::PutResult::kStored, model.emplace(name, value).second);
        break;
      case 2:
        EXPECT_EQ(must(store()->remove(address(name), true)), model.erase(name) == 1);
        break;
      case 3:
        must(store()->set_pinned(address(name), seed % 2 == 0));
        break;
      default:
        store()->note_use(address(name));
        ASSERT_TRUE(get(name) ==
                    (model.contains(name) ? std::optional(model[name]) : std::nullopt));
    }
    if (step % 1000 == 999) {
      reopen();
      ASSERT_EQ(store()->totals().entries, model.size());
    }
  }
  for (const auto& [name, value] : model) {
    must(store()->remove(address(name), true));
  }
  const Totals totals = store()->totals();
  EXPECT_EQ(totals.entries + totals.pinned + totals.value_size.count + totals.stored_size.count, 0);
  for (const Table table : {Table::kEntries, Table::kRecency, Table::kReferences, Table::kBlobs}) {
    must(store()->database().scan(table, "", [&](std::string_view, std::string_view) {
      ADD_FAILURE() << "a record is left in table " << static_cast<int>(table);
      return false;
    }));
  }
}

}  // namespace
}  // namespace stoker::cache
