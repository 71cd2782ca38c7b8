#include "stoker/compiler.h"

#include <dlfcn.h>

#include "common/random.h"
#include "tests/cpp/support/expect.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker {
namespace {

using testing::eventually;
using testing::fails;
using testing::must;

BuildRequest returning(const std::string& expression) {
  return {.source = fmt::format("extern \"C\" int value() {{ return {}; }}\n", expression)};
}

/// Keeps a worker busy until it is cancelled.
BuildRequest endless(const std::stop_source& stop) {
  std::string source = "#define M0\n";
  for (int i = 1; i <= 60; ++i) {
    source += fmt::format("#define M{} M{} M{}\n", i, i - 1, i - 1);
  }
  return {.source = source + "M60 // " + random_hex(4),
          .options = {"-ftrack-macro-expansion=0"},
          .timeout = 100s,
          .stop = stop.get_token()};
}

class CompilerTest : public ::testing::Test {
 protected:
  int value_of(const Artifact& artifact) const {
    const Path path = folder_.write(random_hex(4) + ".so", artifact.bytes);
    void* library = ::dlopen(path.c_str(), RTLD_NOW);
    if (library == nullptr) {
      throw std::runtime_error("the artifact does not load");
    }
    return reinterpret_cast<int (*)()>(::dlsym(library, "value"))();
  }
  double metric(const std::string& name) const {
    return stack_.metric(Daemon::kCompile, "stoker_compile_" + name);
  }
  bool reaches(const std::string& name, double value) const {
    return eventually([&] { return metric(name) == value; });
  }

  testing::TempDir folder_;
  testing::TestStack stack_{"[compile]\nworkers = 1\nqueue_limit = 2\n"};
  Compiler compiler_{stack_.stack()};
};

TEST_F(CompilerTest, TextInMemoryIsBuiltOnceAndKeyedOnItsHeaders) {
  BuildRequest request = returning("N");
  request.source->insert(0, "#include \"sub/n.h\"\n");
  request.headers = {{"sub/n.h", "#define N 7"}};
  const Artifact first = must(compiler_.build(request));
  EXPECT_EQ(first.origin, BuildOrigin::kPool) << first.reason;
  EXPECT_EQ(value_of(first), 7);
  const Artifact second = must(Compiler(stack_.stack()).build(request));
  EXPECT_EQ(second.origin, BuildOrigin::kCache);
  EXPECT_EQ(second.bytes, first.bytes);
  request.headers["sub/n.h"] = "#define N 8";
  EXPECT_EQ(value_of(must(compiler_.build(request))), 8);
  EXPECT_EQ(metric("builds_total"), 2);
}

TEST_F(CompilerTest, AnErrorNamesItsPlaceAndIsNotCached) {
  const BuildRequest request{.path = "scale.cpp", .source = "\nint x = missing;\n"};
  for (int i = 0; i < 2; ++i) {
    EXPECT_TRUE(fails(compiler_.build(request), Code::kCompileError,
                      "scale.cpp:2:9: error: 'missing' was not declared"));
  }
  EXPECT_EQ(metric("jobs_failed_total"), 2);
}

TEST_F(CompilerTest, BadRequestsSayWhatIsWrong) {
  EXPECT_TRUE(
      fails(compiler_.build({.source = "", .target = "sm90"}), Code::kInvalidArgument, "sm90"));
  EXPECT_TRUE(fails(compiler_.build({.path = "../k.cpp", .source = ""}), Code::kInvalidArgument));
  EXPECT_TRUE(fails(compiler_.build({.path = "absent.cpp"}), Code::kNotFound, "absent.cpp"));
}

TEST_F(CompilerTest, CancellingDropsAQueuedBuildAndKillsARunningOne) {
  const std::stop_source stop_running;
  const std::stop_source stop_queued;
  auto running = compiler_.build_async(endless(stop_running));
  ASSERT_TRUE(reaches("builds_total", 1));
  auto queued = compiler_.build_async(endless(stop_queued));
  ASSERT_TRUE(reaches("queue_depth", 1));
  stop_queued.request_stop();
  EXPECT_TRUE(fails(queued.get(), Code::kCancelled));
  EXPECT_TRUE(reaches("queue_depth", 0));
  stop_running.request_stop();
  EXPECT_TRUE(fails(running.get(), Code::kCancelled));
  EXPECT_TRUE(reaches("workers", 0));
  EXPECT_EQ(metric("builds_total"), 1);
  EXPECT_EQ(metric("jobs_dequeued_total"), 2);
}

TEST_F(CompilerTest, ADeadlineEndsTheCallAndTheBuild) {
  BuildRequest request = endless(std::stop_source());
  must(compiler_.build(returning("1")));
  request.timeout = 1s;
  EXPECT_TRUE(fails(compiler_.build(request), Code::kTimeout));
  EXPECT_TRUE(reaches("workers", 0));
  EXPECT_EQ(must(compiler_.build(returning("2"))).origin, BuildOrigin::kPool);
}

TEST_F(CompilerTest, AnUrgentBuildOvertakesAndAFullQueueBuildsLocally) {
  const std::stop_source stop_first;
  const std::stop_source stop_second;
  auto first = compiler_.build_async(endless(stop_first));
  ASSERT_TRUE(reaches("workers", 1));
  auto second = compiler_.build_async(endless(stop_second));
  ASSERT_TRUE(reaches("queue_depth", 1));
  BuildRequest request = returning("3");
  request.priority = BuildPriority::kHigh;
  auto urgent = compiler_.build_async(request);
  ASSERT_TRUE(reaches("queue_depth", 2));

  const Artifact refused = must(compiler_.build(returning("4")));
  EXPECT_EQ(refused.origin, BuildOrigin::kLocal);
  EXPECT_NE(refused.reason.find("compile.queue_limit"), std::string::npos) << refused.reason;
  EXPECT_EQ(value_of(refused), 4);

  stop_first.request_stop();
  EXPECT_TRUE(fails(first.get(), Code::kCancelled));
  const Artifact built = must(urgent.get());
  EXPECT_EQ(second.wait_for(0s), std::future_status::timeout);
  stop_second.request_stop();
  EXPECT_EQ(value_of(built), 3);
  EXPECT_EQ(built.queue_depth, 2);
  EXPECT_GT(built.queue_wait.count(), 0);
  EXPECT_EQ(metric("queue_depth_max"), 2);
}

TEST_F(CompilerTest, EqualRequestsShareABuildThatOutlivesTheFirst) {
  const std::stop_source stop_blocker;
  const std::stop_source stop_first;
  auto blocker = compiler_.build_async(endless(stop_blocker));
  ASSERT_TRUE(reaches("workers", 1));
  BuildRequest request = returning("5");
  request.stop = stop_first.get_token();
  auto first = compiler_.build_async(request);
  ASSERT_TRUE(reaches("queue_depth", 1));
  auto second = Compiler(stack_.stack()).build_async(returning("5"));
  ASSERT_TRUE(reaches("requests_merged_total", 1));
  stop_first.request_stop();
  EXPECT_TRUE(fails(first.get(), Code::kCancelled));
  stop_blocker.request_stop();
  EXPECT_TRUE(fails(blocker.get(), Code::kCancelled));
  EXPECT_EQ(value_of(must(second.get())), 5);
  EXPECT_EQ(metric("jobs_enqueued_total"), 2);
}

}  // namespace
}  // namespace stoker
