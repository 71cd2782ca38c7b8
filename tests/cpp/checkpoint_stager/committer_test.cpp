// Which of a job's stagers commits a save, and who does when that one cannot.

#include <algorithm>
#include <atomic>
#include <csignal>
#include <latch>

#include "checkpoint_stager/storage/notices.h"
#include "services/contracts/checkpoint/file_names.h"
#include "tests/cpp/checkpoint_stager/job.h"

namespace stoker::checkpoint {
namespace {

/// Six ranks on three nodes, of which `node_` has rank 0.
class ThreeNodes : public Job {
 protected:
  explicit ThreeNodes(const std::string& config) : Job(config), second_(config), third_(config) {
    WriterOptions options{
        .directory = directory_, .attempt = new_attempt(), .world_size = 6, .keep = 2};
    for (const Node* node : {&node_, &node_, &second_, &second_, &third_, &third_}) {
      ranks_.emplace_back(*node, options);
      ++options.rank;
    }
  }

  /// Has the ranks from `first` up to `end` save a step.
  void save(int64_t step, size_t first = 0, size_t end = 6) {
    for (size_t rank = first; rank < end; ++rank) {
      saves_.at(rank) = ranks_[rank].save(step, static_cast<float>(step));
    }
  }

  void await_commit(size_t first = 0) const {
    for (size_t rank = first; rank < saves_.size(); ++rank) {
      must(wait(saves_.at(rank)));
    }
  }

  void lose_first_node() {
    ::kill(first_stager_, SIGSTOP);
    for (const size_t rank : {0, 1}) {
      saves_.at(rank) = nullptr;
      ranks_[rank].die();
    }
    node_.kill();
    node_.mend();
  }

  /// Has the first node write its parts of step 1, and then loses it.
  void lose_first_node_after_its_parts() {
    save(1, 0, 2);
    must(await_queued_writes(node_.stack(), directory_));
    lose_first_node();
  }

  pid_t first_stager_ = node_.pid();
  Node second_;
  Node third_;
  std::vector<Rank> ranks_;
  std::array<std::shared_ptr<Save>, 6> saves_;
};

/// No stager takes over within a test because it has waited.
class PatientNodes : public ThreeNodes {
 protected:
  PatientNodes() : ThreeNodes("lease_time = \"10 min\"") {}

  /// Waits until storage has the parts, without asking any stager.
  void await_parts() const {
    ASSERT_TRUE(eventually([&] { return stored() == "1 written"; })) << stored();
  }
};

class HastyNodes : public ThreeNodes {
 protected:
  HastyNodes() : ThreeNodes("lease_time = \"1 s\"") {}

  /// Saves step 1, and freezes the first node's stager at that operation of its commit. The others
  /// are held until then, so that none of them commits first.
  void stop_first_node_at(std::string_view operation) {
    node_.fault(fmt::format("hold {}", operation));
    save(1, 2);
    const std::array others{second_.pid(), third_.pid()};
    must(await_queued_writes(second_.stack(), directory_));
    must(await_queued_writes(third_.stack(), directory_));
    std::ranges::for_each(others, [](pid_t stager) { ::kill(stager, SIGSTOP); });
    save(1, 0, 2);
    EXPECT_TRUE(eventually([&] { return node_.met_fault(); }));
    ::kill(first_stager_, SIGSTOP);
    std::ranges::for_each(others, [](pid_t stager) { ::kill(stager, SIGCONT); });
  }
};

TEST_F(PatientNodes, OnlyRankZerosStagerReadsIndexesOrListsSteps) {
  save(1);
  await_commit();
  must(await_queued_writes(node_.stack(), directory_));
  for (const Node* node : {&node_, &second_, &third_}) {
    node->watch_reads();
  }
  for (const int step : {2, 3, 4}) {
    save(step);
    await_commit();
  }
  EXPECT_EQ(node_.count_reads("open */step-*/*-*.json"), 3 * 6);
  for (const Node* node : {&second_, &third_}) {
    EXPECT_GT(node->count_reads("open */stoker.json"), 0);
    EXPECT_EQ(node->count_reads("open */step-*/*-*.json"), 0);
    EXPECT_EQ(node->count_reads("list */step-*"), 0);
  }
  EXPECT_EQ(stored(), "4 committed, 3 committed");
  EXPECT_EQ(load(), (Loaded{4, 4}));
}

TEST_F(PatientNodes, ANodeTakesOverForAReaderThatAsksIt) {
  lose_first_node_after_its_parts();
  save(1, 2);
  await_parts();
  must(await_queued_writes(third_.stack(), directory_));
  EXPECT_EQ(stored(), "1 committed");
  await_commit(2);
}

TEST_F(PatientNodes, OneNodeTakesOverWhenTheJobDies) {
  lose_first_node_after_its_parts();
  save(1, 2);
  await_parts();
  second_.watch_reads();
  third_.watch_reads();
  saves_ = {};
  ranks_.clear();
  EXPECT_TRUE(eventually([&] { return stored() == "1 committed"; }));
  for (const Node* node : {&second_, &third_}) {
    must(await_queued_writes(node->stack(), directory_));
  }
  EXPECT_EQ(
      second_.count_reads("open */step-*/*-*.json") + third_.count_reads("open */step-*/*-*.json"),
      6);
  EXPECT_EQ(load(), (Loaded{1, 1}));
}

TEST_F(PatientNodes, ANodeTakesOverBeforeItStops) {
  lose_first_node_after_its_parts();
  save(1, 2);
  await_parts();
  second_.stop();
  EXPECT_EQ(stored(), "1 committed");
}

TEST_F(HastyNodes, AnotherCommitsIfTheFirstIsLostBeforeTheStepIsWhole) {
  lose_first_node_after_its_parts();
  save(1, 2);
  await_commit(2);
  EXPECT_EQ(load(), (Loaded{1, 1}));
}

TEST_F(HastyNodes, AnotherCommitsIfTheFirstIsLostInMidCommit) {
  stop_first_node_at("rename stoker.json");
  lose_first_node();
  await_commit(2);
  EXPECT_EQ(load(), (Loaded{1, 1}));
}

TEST_F(HastyNodes, AnotherCommitsWhileTheFirstIsFrozen) {
  stop_first_node_at("create .metadata");
  await_commit(2);
  ::kill(first_stager_, SIGCONT);
  node_.mend();
  await_commit();
  save(2);
  await_commit();
  EXPECT_EQ(load(1), (Loaded{1, 1}));
  EXPECT_EQ(load(), (Loaded{2, 2}));
}

TEST_F(PatientNodes, AnotherCommitsAtOnceIfTheFirstCannot) {
  node_.fault("fail create .metadata");
  save(1);
  await_commit(2);
  EXPECT_EQ(load(), (Loaded{1, 1}));
}

TEST(CommitTurn, IsHeldByOneStagerAtATime) {
  constexpr uint32_t kStagers = 16;
  const TempDir notices;
  const SaveInfo save{new_attempt(), 1};
  std::atomic<int> inside = 0;
  std::atomic<uint32_t> turns = 0;
  std::latch start(kStagers);
  std::vector<std::jthread> stagers;
  stagers.reserve(kStagers);
  for (uint32_t rank = 0; rank < kStagers; ++rank) {
    stagers.emplace_back([&, rank] {
      start.arrive_and_wait();
      const CommitTurn turn(local_file_system(), notices.path(), {save, rank}, {1h, 1h},
                            [] { return false; });
      EXPECT_EQ(++inside, 1);
      std::this_thread::sleep_for(1ms);
      --inside;
      ++turns;
    });
  }
  stagers.clear();
  EXPECT_EQ(turns, kStagers);
  EXPECT_TRUE(must(local_file_system().list(notices.path())).empty());
}

TEST(CommitTurn, ShowsThatItsStagerIsAliveAndIsNotWaitedForWithoutEnd) {
  const TempDir notices;
  const SaveInfo save{new_attempt(), 1};
  const auto is_needless = [] { return false; };
  const CommitTurn first(local_file_system(), notices.path(), {save, 0}, {4ms, 1h}, is_needless);
  const Path notice = notices.path() / part_file_name(save, 0, ".committing");
  const auto text = [&] { return must(read_file(local_file_system(), notice, kibibytes(1))); };
  EXPECT_TRUE(eventually([&, before = text()] { return text() != before; }));
  const CommitTurn second(local_file_system(), notices.path(), {save, 1}, {1h, 10ms}, is_needless);
  EXPECT_TRUE(std::filesystem::exists(notices.path() / part_file_name(save, 1, ".committing")));
}

}  // namespace
}  // namespace stoker::checkpoint
