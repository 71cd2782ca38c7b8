#include "checkpoint_stager/work_queues.h"
#include "services/contracts/checkpoint/file_names.h"
#include "tests/cpp/checkpoint_stager/job.h"

namespace stoker::checkpoint {
namespace {

/// Two ranks, on one node or on two.
class Ranks : public Job, public ::testing::WithParamInterface<int> {
 protected:
  /// With a short lease, a stager soon takes over the commits of one that has died.
  static constexpr const char* kConfig = "lease_time = \"1 s\"";

  Ranks() : Job(kConfig), other_(kConfig) {}

  const Node& second_node() const { return GetParam() == 1 ? node_ : other_; }

  std::pair<Rank, Rank> start(WriterOptions options = {}) const {
    options.directory = directory_;
    options.attempt = new_attempt();
    options.world_size = 2;
    Rank first(node_, options);
    options.rank = 1;
    return {std::move(first), Rank(second_node(), options)};
  }

  static void commit(const Rank& first, const Rank& second, int64_t step) {
    const auto save = first.save(step, static_cast<float>(step));
    must(second.commit(step, static_cast<float>(step)));
    must(wait(save));
  }

  void await_both_nodes() const {
    must(await_queued_writes(second_node().stack(), directory_));
    must(await_queued_writes(node_.stack(), directory_));
  }

  Node other_;
};

INSTANTIATE_TEST_SUITE_P(Stagers, Ranks, ::testing::Values(1, 2),
                         ::testing::PrintToStringParamName());

TEST_P(Ranks, StepCommitsOnlyWithEveryPart) {
  const auto [first, second] = start();
  const auto save = first.save(1, 1);
  await_both_nodes();
  EXPECT_TRUE(fails(save->wait(Deadline::after(20ms)), Code::kTimeout));
  EXPECT_EQ(stored(), "1 incomplete");
  EXPECT_EQ(load(), Loaded());

  must(second.commit(1, 1));
  must(wait(save));
  EXPECT_EQ(load(), (Loaded{1, 1}));
  EXPECT_EQ(from_memory_, GetParam() == 1);
}

TEST_P(Ranks, EverySaveIsReportedDurableThoughItIsPrunedOrOverwrittenAtOnce) {
  const auto [first, second] = start({.keep = 1});
  std::vector<std::shared_ptr<Save>> saves;
  for (int i = 0; i < 30; ++i) {
    saves.push_back(first.save(i / 3, static_cast<float>(i)));
    saves.push_back(second.save(i / 3, static_cast<float>(i)));
  }
  for (const auto& save : saves) {
    must(wait(save));
  }
  must(first->close(Ending::kFinished));
  must(second->close(Ending::kFinished));
  EXPECT_EQ(stored(), "9 committed");
  EXPECT_EQ(files_of(9).size(), 7);
  EXPECT_EQ(load(), (Loaded{9, 29}));
}

TEST_P(Ranks, FailedWriteIsNamedToBothAndTheNextSaveWorks) {
  const auto [first, second] = start();
  second_node().fault("fail write -1.distcp");
  const auto save = first.save(1, 1);
  EXPECT_TRUE(fails(second.commit(1, 1), Code::kStorageError, "rank 1"));
  EXPECT_TRUE(fails(wait(save), Code::kStorageError, "rank 1"));
  second_node().mend();

  commit(first, second, 2);
  await_both_nodes();
  EXPECT_EQ(stored(), "2 committed");
}

TEST_F(Job, ANodesRanksAreWrittenSideBySideUpToALimit) {
  constexpr uint32_t kRanks = WorkQueues::kMostAtOnce + 2;
  WriterOptions options{.directory = directory_, .attempt = new_attempt(), .world_size = kRanks};
  std::vector<Rank> ranks;
  std::vector<std::shared_ptr<Save>> saves;
  node_.fault("hold write .distcp");
  for (; options.rank < kRanks; ++options.rank) {
    saves.push_back(ranks.emplace_back(node_, options).save(1, 1));
  }
  node_.await_fault();
  ASSERT_TRUE(eventually([&] { return files_of(1).size() >= WorkQueues::kMostAtOnce; }));
  EXPECT_TRUE(fails(saves.back()->wait(Deadline::after(100ms)), Code::kTimeout));
  EXPECT_EQ(files_of(1).size(), WorkQueues::kMostAtOnce);

  node_.mend();
  for (const auto& save : saves) {
    must(wait(save));
  }
  EXPECT_EQ(load(), (Loaded{1, 1}));
}

TEST_P(Ranks, ARankWhoseWriteStallsHoldsUpOnlyItsOwnLaterParts) {
  const auto [first, second] = start();
  node_.fault("hold write -1-0.distcp");
  for (const int step : {1, 2}) {
    first.save(step, static_cast<float>(step));
    second.save(step, static_cast<float>(step));
  }
  ASSERT_TRUE(eventually([&] { return stored() == "2 incomplete, 1 incomplete"; }));
  for (const std::string& name : files_of(2)) {
    EXPECT_EQ(parse_part_file_name(name).value().rank, 1);
  }
  node_.mend();
  EXPECT_TRUE(eventually([&] { return stored() == "2 committed, 1 committed"; }));
}

TEST_F(Job, NodeThatDiesInMidWriteIsNamedAndTheNextAttemptSaves) {
  const Node other;
  const auto start = [&](Duration commit_timeout) {
    WriterOptions options{.directory = directory_,
                          .attempt = new_attempt(),
                          .world_size = 2,
                          .commit_timeout = commit_timeout};
    Rank first(node_, options);
    options.rank = 1;
    return std::pair(std::move(first), Rank(other, options));
  };
  auto [first, second] = start(200ms);
  other.fault("hold sync -1.distcp");
  second.save(1, 1);
  other.await_fault();
  other.kill_with(second);
  EXPECT_TRUE(fails(first.commit(1, 1), Code::kTimeout, "no part came from rank 1"));
  EXPECT_EQ(stored(), "1 incomplete");

  first.die();
  other.mend();
  must(await_queued_writes(node_.stack(), directory_));
  const auto [new_first, new_second] = start(60s);
  const auto save = new_first.save(1, 2);
  must(new_second.commit(1, 2));
  must(wait(save));
  EXPECT_EQ(load(), (Loaded{1, 2}));
}

TEST_P(Ranks, RankThatDiesBeforeSealingIsNamedAtOnce) {
  auto [first, second] = start();
  commit(first, second, 1);
  const auto save = first.save(2, 2);
  second.die();
  EXPECT_TRUE(fails(wait(save), Code::kUnavailable, "rank 1 died"));
  EXPECT_TRUE(fails(first.commit(3, 3), Code::kUnavailable, "rank 1 died"));
  await_both_nodes();
  EXPECT_EQ(stored(), "1 committed");
}

TEST_P(Ranks, RankThatGivesUpTellsTheOthersWhy) {
  const auto [first, second] = start();
  commit(first, second, 1);
  second->abandon(2, "its state cannot be pickled");
  EXPECT_TRUE(fails(first.commit(2, 2), Code::kCancelled, "rank 1 gave it up: its state cannot"));
  must(second->check());
  commit(first, second, 3);
}

TEST_P(Ranks, ASaveThatOneRankBeginsTwiceAfterAnInterruptionStaysInLine) {
  const auto [first, second] = start({.slots = 1});
  second_node().fault("hold write -1.distcp");
  first.save(1, 1);
  second.save(1, 1);
  {
    const rpc::InterruptScope ctrl_c([] { return true; });
    EXPECT_TRUE(fails(second.try_save(2, 2), Code::kCancelled));
  }
  second_node().mend();
  commit(first, second, 2);
  EXPECT_EQ(load(), (Loaded{2, 2}));
}

TEST_F(Job, ARankWithNoMemoryCommitsBesideOneThatHasSlots) {
  const Node small("memory_budget = \"1 KiB\"");
  WriterOptions options{.directory = directory_, .attempt = new_attempt(), .world_size = 2};
  const Rank roomy(node_, options);
  options.rank = 1;
  const Rank cramped(small, options);
  // The cramped rank writes every step, and the other only the last.
  for (int step = 1; step <= 3; ++step) {
    cramped.save(step, static_cast<float>(step), step == 3);
    roomy.save(step, static_cast<float>(step), step == 3);
  }
  EXPECT_TRUE(eventually([&] { return stored() == "3 committed"; })) << stored();
  must(cramped->close(Ending::kFinished));
  EXPECT_EQ(load(), (Loaded{3, 3}));
}

TEST_P(Ranks, SilentRankIsNamedAtTheDeadline) {
  const auto [first, second] = start({.commit_timeout = 200ms});
  EXPECT_TRUE(fails(first.commit(1, 1), Code::kTimeout, "no part came from rank 1 within 200 ms"));
  EXPECT_EQ(stored(), "1 incomplete");
}

TEST_P(Ranks, KilledJobResumesFromTheNewestStepThatEveryRankHad) {
  auto [first, second] = start({.slots = 3});
  for (const int step : {9, 10}) {
    first.save(step, static_cast<float>(step), false);
    second.save(step, static_cast<float>(step), false);
  }
  first.save(11, 11, false);
  first.die();
  second.die();
  await_both_nodes();
  EXPECT_EQ(load(), (Loaded{10, 10}));

  // Rank 0's part of the dead attempt's step 11 must not complete the new attempt's.
  const auto [new_first, new_second] = start();
  const auto save = new_second.save(11, 12);
  await_both_nodes();
  EXPECT_EQ(load(), (Loaded{10, 10}));
  must(new_first.commit(11, 12));
  must(wait(save));
  EXPECT_EQ(load(), (Loaded{11, 12}));
}

TEST_P(Ranks, StepThatOneRankSkipsIsSkippedByAll) {
  const auto [first, second] = start({.skip_when_behind = true});
  second_node().fault("hold write -1.distcp");
  std::vector<std::shared_ptr<Save>> saves;
  for (int step = 1; step <= 3; ++step) {
    saves.push_back(second.save(step, 1));
    saves.push_back(first.save(step, 1));
    if (GetParam() == 2) {
      must(await_queued_writes(node_.stack(), directory_));
    }
  }
  second_node().mend();
  EXPECT_TRUE(fails(wait(saves[4]), Code::kOverloaded, "skipped"));
  EXPECT_TRUE(fails(wait(saves[5]), Code::kOverloaded, "rank 1"));
  must(first->close(Ending::kFinished));
  must(second->close(Ending::kFinished));
  EXPECT_EQ(stored(), "2 committed, 1 committed");
}

TEST_P(Ranks, CloseStoresTheLastMemoryOnlyStepAndNoOther) {
  const auto [first, second] = start({.slots = 3});
  for (int step = 1; step <= 4; ++step) {
    first.save(step, 1, false);
    second.save(step, 1, false);
  }
  const std::jthread closer([&rank = first] { EXPECT_TRUE(rank->close(Ending::kFinished)); });
  must(second->close(Ending::kFinished));
  await_both_nodes();
  EXPECT_EQ(stored(), "4 committed");
}

TEST_P(Ranks, CommitSurvivesTheDeathOfAStager) {
  const auto [first, second] = start();
  const auto early = first.save(1, 1);
  first.save(2, 2);
  first.save(3, 3);  // Takes step 1's slot, so that only its commit can be awaited.
  await_both_nodes();
  node_.kill();
  for (int step = 1; step <= 3; ++step) {
    must(second.commit(step, static_cast<float>(step)));
  }
  must(wait(early));
  must(first->close(Ending::kFinished));
  EXPECT_EQ(load(1), (Loaded{1, 1}));
}

TEST_P(Ranks, PiecesThatOverlapAreRefusedOnEveryRank) {
  const auto [first, second] = start();
  const auto wrong =
      must(second->begin({.step = 1, .plan = must(Plan::make(first.plan().items()))}));
  must(wrong->seal());
  EXPECT_TRUE(fails(first.commit(1, 1), Code::kInvalidArgument, "pieces of 'w' overlap"));
  EXPECT_TRUE(fails(wait(wrong), Code::kInvalidArgument, "pieces of 'w' overlap"));
  await_both_nodes();
  EXPECT_EQ(stored(), "");
}

TEST_P(Ranks, PartsOfDifferentStepsAreNeverJoined) {
  const auto [first, second] = start({.commit_timeout = 3s});
  commit(first, second, 1);
  const auto save = first.save(2, 2, false);
  second.save(3, 3, false);
  EXPECT_EQ(load(), (Loaded{1, 1}));
  EXPECT_TRUE(GetParam() == 1
                  ? fails(wait(save), Code::kInvalidArgument, "rank 1 saved step-3 where rank 0")
                  : fails(wait(save), Code::kTimeout, "rank 1"));
}

TEST_P(Ranks, RankThatCrashesWritesItsPartAndDoesNotWaitForTheOthers) {
  auto [first, second] = start();
  first.save(1, 1, false);
  EXPECT_TRUE(fails(first->close(Ending::kAbrupt), Code::kTimeout, "step 1 may not be saved"));
  second.save(1, 1, false);
  second.die();
  EXPECT_TRUE(eventually([&] { return stored() == "1 committed"; }));
}

TEST_P(Ranks, RankThatRunsAheadKeepsTheLastStepThatAllHave) {
  auto [first, second] = start();
  first.save(1, 1, GetParam() == 2);
  const auto save = second.save(1, 1, GetParam() == 2);
  for (int step = 2; step < 8; ++step) {
    first.save(step, 9, false);
  }
  first.die();
  await_both_nodes();
  EXPECT_EQ(load(), (Loaded{1, 1}));
}

}  // namespace
}  // namespace stoker::checkpoint
