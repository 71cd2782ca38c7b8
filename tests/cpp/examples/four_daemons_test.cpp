#include <gtest/gtest.h>

#include "common/process/subprocess.h"
#include "tests/cpp/support/expect.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker::testing {
namespace {

std::string run_example(const TestStack& stack, const Path& checkpoints, int steps) {
  Environment environment = current_environment();
  environment["STOKER_HOME"] = stack.home().root();
  const Output output = must(capture(
      local_launcher(),
      {.arguments = {program_directory() / "four_daemons", checkpoints, std::to_string(steps)},
       .environment = environment},
      Deadline::after(120s)));
  EXPECT_TRUE(output.status.success()) << output.err;
  return output.out;
}

TEST(FourDaemonsExample, SecondRunBuildsNothingAndEndsWhereOneLongRunDoes) {
  const TestStack stack;
  const TempDir runs;
  EXPECT_TRUE(run_example(stack, runs.path() / "split", 70)
                  .starts_with("points: made\nkernel: built\nfirst step: 1\n"));

  const std::string whole = run_example(stack, runs.path() / "whole", 600);
  const std::string result = whole.substr(whole.find("slope "));
  EXPECT_NEAR(std::stod(result.substr(result.find(' '))), 3, 0.01);
  EXPECT_NEAR(std::stod(result.substr(result.rfind(' '))), -1, 0.01);

  EXPECT_EQ(run_example(stack, runs.path() / "split", 600),
            "points: from the cache\nkernel: from the cache\nfirst step: 71\n" + result);
  EXPECT_EQ(stack.metric(Daemon::kCompile, "stoker_compile_builds_total"), 1);
}

}  // namespace
}  // namespace stoker::testing
