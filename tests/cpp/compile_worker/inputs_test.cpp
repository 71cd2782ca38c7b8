#include <algorithm>
#include <atomic>
#include <latch>

#include "compile_worker/queue/build_preparer.h"
#include "services/client/compile/cxx_plan.h"
#include "services/contracts/compile/string_list.h"
#include "tests/cpp/support/expect.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker::compile {
namespace {

using testing::fails;
using testing::must;
using testing::TempDir;

TEST(InputStore, AsksForWhatItLacksAndEvictionSparesTrees) {
  const TempDir folder;
  InputStore store(folder.path(), kibibytes(16));
  const std::string manifest = pack_manifest({{"a/x.h", Digest::of("x")}, {"empty/", {}}});
  std::vector<Digest> missing;
  EXPECT_EQ(must(store.tree(Digest::of(manifest), missing)), nullptr);
  must(store.add(manifest));
  EXPECT_EQ(must(store.tree(Digest::of(manifest), missing)), nullptr);
  EXPECT_EQ(missing, (std::vector{Digest::of(manifest), Digest::of("x")}));
  must(store.add("x"));
  const auto tree = must(store.tree(Digest::of(manifest), missing));

  for (int i = 0; i < 20; ++i) {
    must(store.add(std::to_string(i)));
  }
  EXPECT_EQ(must(local_file_system().list(folder.path())).size(), 4 + 1);
  EXPECT_EQ(must(read_file(local_file_system(), tree->directory.path() / "a/x.h", {1})), "x");
}

TEST(BuildPreparer, WhileItIsStuckNobodyWaitsForIt) {
  struct MovableClock final : Clock {
    Instant now() const override { return Instant(elapsed.load()); }
    WallTime wall() const override { return {}; }
    std::atomic<Duration> elapsed;
  } clock;
  host::Metrics metrics;
  const WorkspaceContext workspace_context{local_launcher(), Sandbox::unconfined(), {}};
  ToolchainRegistry toolchains(workspace_context, Memo({}), metrics);
  InputStore inputs({}, {});
  std::latch started(1);
  std::latch disk(1);
  int turned_away = 0;
  const auto give_up = [&](const Error&) { ++turned_away; };
  BuildPreparer preparer(toolchains, inputs, clock);

  preparer.submit(
      [&] {
        started.count_down();
        disk.wait();
      },
      give_up);
  preparer.submit([] {}, give_up);
  started.wait();
  preparer.fail_waiting_if_stuck();
  EXPECT_EQ(turned_away, 0);
  clock.elapsed = 1min;
  preparer.fail_waiting_if_stuck();
  preparer.fail_waiting_if_stuck();
  EXPECT_EQ(turned_away, 2);
  preparer.submit([] {}, give_up);
  EXPECT_EQ(turned_away, 3);
  disk.count_down();
  EXPECT_TRUE(testing::eventually([&] { return preparer.health().ok(); }));
}

TEST(InputManifest, RefusesPathsThatLeaveTheTree) {
  for (const char* path : {"/x", "../x", "a/../../x", "a//b", ""}) {
    EXPECT_TRUE(fails(unpack_manifest(pack_manifest({{path, {}}})), Code::kInvalidArgument))
        << path;
  }
}

TEST(InputManifest, RelativePathsComeBackAsTheyWent) {
  for (const char* path : {"/usr/x.h", "x.h", "_/x.h", "../x.h", "../../a/x.h"}) {
    EXPECT_EQ(requester_path(must(tree_path(path))), path);
  }
}

TEST(Memo, ForgetsWhenAWatchedPathChangesOrTheEntryIsDamaged) {
  const TempDir folder;
  const Memo memo(folder.path() / "memo");
  int times = 0;
  const auto get_or_compute = [&] {
    return must(memo.get_or_compute({"q"},
                                    [&](FileDependencies& dependencies) -> Result<Memo::Answer> {
                                      dependencies.watch(folder.path() / "watched");
                                      return Memo::Answer{std::to_string(++times)};
                                    }))
        .at(0);
  };
  EXPECT_EQ(get_or_compute(), "1");
  EXPECT_EQ(get_or_compute(), "1");
  folder.write("memo/" + must(local_file_system().list(folder.path() / "memo")).at(0), "junk");
  EXPECT_EQ(get_or_compute(), "2");
  folder.write("watched", "");
  EXPECT_EQ(get_or_compute(), "3");
}

/// Runs everything as a host whose own processor is `cpu` would.
class HostWith final : public Launcher {
 public:
  explicit HostWith(const std::string& cpu) : flag_("-march=" + cpu) {}
  Result<std::unique_ptr<Process>> start(const Command& command) override {
    Command there = command;
    std::ranges::replace(there.arguments, std::string("-march=native"), flag_);
    return local_launcher().start(there);
  }

 private:
  std::string flag_;
};

TEST(Key, NativeMeansTheRequestersProcessor) {
  const TempDir folder;
  folder.write("k.cpp", "");
  const auto key_on = [&](const std::string& cpu) {
    HostWith host(cpu);
    const Requester requester{host, Memo({}), current_environment(), folder.path()};
    const BuildPlan plan = must(plan_cxx(requester, {{"-c", "k.cpp", "-march=native"}})).plan;
    EXPECT_EQ(plan.spec.flags.at(0), "-march=" + cpu);
    return cache_key_of(plan.spec, plan.headers, plan.libraries).name;
  };
  EXPECT_EQ(key_on("haswell"), key_on("haswell"));
  EXPECT_NE(key_on("haswell"), key_on("skylake-avx512"));
}

}  // namespace
}  // namespace stoker::compile
