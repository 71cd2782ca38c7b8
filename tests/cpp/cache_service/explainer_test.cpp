#include "cache_service/requests/explainer.h"

#include "tests/cpp/cache_service/store_fixture.h"

namespace stoker::cache {
namespace {

using testing::must;
using Differences = std::vector<Difference>;

class CacheExplainer : public StoreFixture {
 protected:
  std::string add(std::vector<Field> fields, std::string_view kind = "cpp") const {
    const Key key = Key::from_fields(kind, std::move(fields));
    must(store_manager->put({.key = {"test", key.name, encode_fields(key.fields)}, .value = "v"}));
    return key.name;
  }
  Miss miss(const std::vector<Field>& fields) const {
    return {address(Key::from_fields("cpp", fields).name), encode_fields(fields), clock.wall()};
  }
  Explanation explain(const Miss& missed) const {
    const auto opened = store();
    return must(Explainer(*opened).explain(missed));
  }
};

TEST_F(CacheExplainer, NamesChangedAddedAndDroppedFields) {
  add({{"flag", "-O2"}, {"flag", "-g"}, {"old.h", "1"}});
  EXPECT_EQ(explain(miss({{"flag", "-g"}, {"flag", "-O3"}, {"new.h", "2"}})).differences,
            (Differences{{"flag", "-O3", "-O2"}, {"new.h", "2", {}}, {"old.h", {}, "1"}}));
}

TEST_F(CacheExplainer, MatchesAKernelWithItsOwnEarlierBuild) {
  const auto kernel = [](int number, const std::string& version) -> std::vector<Field> {
    return {{"source", std::to_string(number)}, {"a.h", version}, {"b.h", version}};
  };
  std::vector<std::string> earlier;
  earlier.reserve(10);
  for (int i = 0; i < 10; ++i) {
    earlier.push_back(add(kernel(i, "old")));
  }
  add(kernel(0, "new"));
  const Explanation explanation = explain(miss(kernel(4, "new")));
  EXPECT_EQ(explanation.nearest, earlier[4]);
  EXPECT_EQ(explanation.differences, (Differences{{"a.h", "new", "old"}, {"b.h", "new", "old"}}));
}

TEST_F(CacheExplainer, IgnoresOtherKindsAndWhatWasStoredAfterTheMiss) {
  add({{"a", "1"}}, "cuda");
  add({{"a", "1"}}, "cpp/probe");
  const Miss missed = miss({{"a", "1"}});
  add({{"a", "1"}});
  add({{"a", "2"}});
  EXPECT_EQ(explain(missed).nearest, "");
}

TEST_F(CacheExplainer, NoticesOrderAndChangesFarIntoALongValue) {
  const std::string start(5000, 'x');
  add({{"flag", "-Ia"}, {"flag", "-Ib"}, {"source", start + "1"}});
  EXPECT_TRUE(explain(miss({{"flag", "-Ib"}, {"flag", "-Ia"}, {"source", start + "1"}})).reordered);
  const auto differences =
      explain(miss({{"flag", "-Ia"}, {"flag", "-Ib"}, {"source", start + "2"}})).differences;
  ASSERT_EQ(differences.size(), 1);
  EXPECT_EQ(differences[0].field, "source");
}

TEST(CacheMissLog, KeepsTheLatestMissesEachOnce) {
  MissLog log;
  for (int i = 0; i < 3000; ++i) {
    log.note_miss({"test", std::to_string(i / 2)}, {});
  }
  const auto misses = log.recent({}, 5000);
  EXPECT_EQ(misses.size(), MissLog::kMostMisses / 2);
  EXPECT_EQ(misses.front().address, "test:1499");
}

}  // namespace
}  // namespace stoker::cache
