// Gives every target its corpus, in any build.
#include <gtest/gtest.h>

#include <map>

#include "tests/fuzz/target.h"

namespace stoker::fuzz {

void PrintTo(const Target& target, std::ostream* out) { *out << target.name; }

namespace {

class FuzzCorpusTest : public ::testing::TestWithParam<Target> {};

TEST_P(FuzzCorpusTest, SeedsAreAcceptedAndNothingElseDoesHarm) {
  const Target& target = GetParam();
  const Path folder = Path(STOKER_CORPUS) / target.name;
  std::map<std::string, std::string> inputs;
  if (const auto names = local_file_system().list(folder)) {
    for (const std::string& name : *names) {
      inputs[name] = must(read_file(local_file_system(), folder / name, kibibytes(64)));
    }
  }
  if (target.make_seed != nullptr) {
    inputs["seed, generated"] = target.make_seed();
  }
  int seeds = 0;
  for (const auto& [name, input] : inputs) {
    SCOPED_TRACE(name);
    const bool is_seed = name.starts_with("seed");
    seeds += is_seed ? 1 : 0;
    max_wait = is_seed ? 60s : 1s;
    EXPECT_NO_THROW(EXPECT_TRUE(target.run(input) || !is_seed));
  }
  EXPECT_GT(seeds, 0);
  EXPECT_FALSE(target.run("?"));
}

INSTANTIATE_TEST_SUITE_P(Each, FuzzCorpusTest, ::testing::ValuesIn(all_targets()));

}  // namespace
}  // namespace stoker::fuzz
