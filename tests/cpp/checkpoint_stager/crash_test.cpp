#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <future>

#include "services/contracts/checkpoint/control_files.h"
#include "tests/cpp/checkpoint_stager/job.h"

namespace stoker::checkpoint {
namespace {

using Crash = Job;

/// Runs `trainer` in a child, which must end by killing itself.
void run_until_killed(const std::function<void()>& trainer) {
  const pid_t child = ::fork();
  if (child == 0) {
    try {
      trainer();
    } catch (const std::exception& problem) {
      fmt::print(stderr, "{}\n", problem.what());
    }
    ::_exit(1);
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  ASSERT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

TEST_F(Crash, KillAsSaveReturnsStillCommitsAndRestoresFromMemory) {
  node_.fault("hold write .distcp");
  run_until_killed([&] {
    const Rank rank(node_, {directory_});
    rank.save(1, 1);
    ::raise(SIGKILL);
  });
  node_.await_fault();
  EXPECT_EQ(stored(), "1 incomplete");
  node_.mend();

  EXPECT_EQ(load(), (Loaded{1, 1}));
  EXPECT_TRUE(from_memory_);
  EXPECT_EQ(stored(), "1 committed");
}

TEST_F(Crash, KillDuringCopyKeepsPreviousSnapshot) {
  run_until_killed([&] {
    const Rank rank(node_, {directory_});
    rank.save(1, 1, false);
    rank.save(2, 2, false);
    const auto unsealed = must(rank.fill(3, 3, false));
    ::raise(SIGKILL);
  });
  EXPECT_EQ(load(), (Loaded{2, 2}));
  EXPECT_TRUE(from_memory_);
  EXPECT_EQ(stored(), "2 committed");

  must(Rank(node_, {directory_}).commit(3, 30));
  EXPECT_EQ(load(), (Loaded{3, 30}));
}

TEST_F(Crash, StagerKilledMidWriteLeavesTheStepIncompleteAndTheLastOneWhole) {
  Rank rank(node_, {directory_});
  must(rank.commit(10, 10));
  node_.fault("hold sync .distcp");
  rank.save(20, 20);
  node_.await_fault();
  node_.kill_with(rank);

  EXPECT_EQ(stored(), "10 committed, 20 incomplete");
  EXPECT_EQ(load(), (Loaded{10, 10}));
}

TEST_F(Crash, RestartSavesAStepThatItsKilledAttemptHadHalfWritten) {
  for (const int64_t step : {21, 20}) {
    Rank killed(node_, {directory_});
    node_.fault("hold sync .distcp");
    killed.save(step, -5);
    node_.await_fault();
    node_.kill_with(killed);
  }
  node_.mend();
  ASSERT_EQ(stored(), "21 incomplete, 20 incomplete");

  Rank restarted(node_, {directory_});
  must(restarted.commit(20, 20));
  must(restarted->close(Ending::kFinished));
  EXPECT_EQ(stored(), "20 committed");
  EXPECT_EQ(files_of(20).size(), 4);
  EXPECT_EQ(load(), (Loaded{20, 20}));
}

TEST_F(Crash, OnlyCommittedStepsCountTowardRetention) {
  Rank rank(node_, {.directory = directory_, .keep = 1});
  node_.fault("hold write step-1/");
  const auto first = rank.save(1, 1);
  rank.save(2, 2);
  node_.fault("hold sync step-2/");
  must(wait(first));
  ASSERT_TRUE(eventually([&] { return stored() == "1 committed, 2 incomplete"; }));
  node_.kill_with(rank);

  EXPECT_EQ(load(), (Loaded{1, 1}));
}

TEST_F(Crash, StagerKilledAtAnyPointOfAnOverwriteLeavesTheOldStepOrTheNew) {
  int saw_old = 0;
  int saw_new = 0;
  for (int point = 1;; ++point) {
    Rank rank(node_, {.directory = directory_, .keep = 1});
    rank->allow_overwrite();
    must(rank.commit(5, 1));
    must(await_queued_writes(node_.stack(), directory_));
    const Path old_file = data_file(5);
    node_.fault(fmt::format("crash {} -", point));
    rank.save(5, 2, false);
    rank.die();  // That starts the write, with no client left to resubmit it.
    ASSERT_TRUE(eventually([&] { return node_.met_fault() || data_file(5) != old_file; }));
    must(await_queued_writes(node_.stack(), directory_));
    if (!node_.met_fault()) {
      break;
    }
    node_.kill();
    const Loaded loaded = load();
    ASSERT_TRUE(loaded == (Loaded{5, 1}) || loaded == (Loaded{5, 2})) << loaded << " at " << point;
    ++(loaded.value == 1 ? saw_old : saw_new);
  }
  EXPECT_GT(saw_old, 5);
  EXPECT_GT(saw_new, 1);
}

TEST_F(Crash, FailureOfAnyOneChangeLosesNothingAndTheNextSaveWorks) {
  const Rank rank(node_, {.directory = directory_, .keep = 1});
  int failures = 0;
  for (int point = 1;; ++point) {
    const int64_t step = 2 * point;
    node_.mend();
    must(rank.commit(step, 1));
    must(await_queued_writes(node_.stack(), directory_));
    node_.fault(fmt::format("fail-nth {} -", point));
    const Status saved = rank.commit(step + 1, 2);
    must(await_queued_writes(node_.stack(), directory_));
    if (!node_.met_fault()) {
      break;
    }
    if (!saved) {
      ++failures;
      EXPECT_TRUE(fails(saved, Code::kStorageError, directory_.native()));
    }
    const std::string expected = fmt::format("{} committed", saved ? step + 1 : step);
    EXPECT_NE(stored().find(expected), std::string::npos) << stored() << " at " << point;
  }
  EXPECT_GT(failures, 10);
}

TEST_F(Crash, PendingSavesAreResubmittedToTheStagersSuccessor) {
  const Rank rank(node_, {directory_});
  node_.fault("hold write .distcp");
  const auto first = rank.save(1, 1);
  const auto second = rank.save(2, 2);
  node_.await_fault();
  node_.kill();
  node_.mend();

  must(wait(second));
  must(wait(first));
  must(rank.commit(3, 3));
  node_.kill();
  EXPECT_EQ(load(1), (Loaded{1, 1}));
  EXPECT_EQ(load(2), (Loaded{2, 2}));
  EXPECT_EQ(load(), (Loaded{3, 3}));
}

TEST_F(Crash, StagerKilledDuringTheCopyLosesNothing) {
  const Rank rank(node_, {directory_});
  const auto save = must(rank.fill(1, 1));
  node_.kill();

  must(save->seal());
  must(wait(save));
  EXPECT_EQ(load(), (Loaded{1, 1}));
}

TEST_F(Crash, ResubmittingASaveThatWasCommittedDoesNotRewriteIt) {
  const Rank rank(node_, {directory_});
  const auto save = rank.save(1, 1);
  ASSERT_TRUE(eventually([&] { return stored() == "1 committed"; }));
  node_.kill();
  node_.fault("fail create .distcp");

  must(wait(save));
  EXPECT_EQ(load(), (Loaded{1, 1}));
}

TEST_F(Crash, StoppingTheStagerFlushesTheNewestSnapshot) {
  const Rank rank(node_, {.directory = directory_, .slots = 3});
  rank.save(1, 1, false);
  rank.save(2, 2, false);
  EXPECT_EQ(stored(), "");
  node_.stop();

  EXPECT_EQ(stored(), "2 committed");
  must(rank.commit(3, 3));
  must(rank->close(Ending::kFinished));
}

TEST_F(Crash, CloseWaitsForSlowStorage) {
  const Rank rank(node_, {directory_});
  node_.fault("hold write .distcp");
  rank.save(1, 1);
  auto closed = std::async(std::launch::async, [&] {
    return rank->close(Ending::kFinished).ok() ? stored() : "failed";
  });
  node_.await_fault();
  node_.mend();

  EXPECT_EQ(closed.get(), "1 committed");
}

TEST_F(Crash, FullDiskIsReportedOnceByPathAndLeavesNothing) {
  const Rank rank(node_, {directory_});
  node_.fault("fail write .distcp");
  const auto save = rank.save(1, 1);
  ASSERT_TRUE(eventually([&] { return must(save->done()); }));
  node_.mend();

  EXPECT_TRUE(fails(rank->check(), Code::kStorageError, (directory_ / "step-1").native()));
  must(rank->check());
  must(rank.commit(2, 2));
  EXPECT_EQ(stored(), "2 committed");
  EXPECT_FALSE(std::filesystem::exists(directory_ / "step-1"));
}

TEST_F(Crash, CloseReportsEveryFailureThatNobodyWaitedFor) {
  const Rank rank(node_, {directory_});
  node_.fault("fail reserve .distcp");
  rank.save(1, 1);
  rank.save(2, 2);

  const Status closed = rank->close(Ending::kFinished);
  EXPECT_TRUE(fails(closed, Code::kStorageError, "step-1 was not saved"));
  EXPECT_TRUE(fails(closed, Code::kStorageError, "step-2 was not saved"));
  EXPECT_TRUE(fails(closed, Code::kStorageError, "available)"));
}

TEST_F(Crash, AFailedSaveWhoseJobDiedUnawareIsWrittenOnceStorageTakesIt) {
  Rank rank(node_, {directory_});
  must(rank.commit(1, 1));
  node_.fault("fail write .distcp");
  rank.save(2, 2);
  ASSERT_TRUE(eventually([&] { return node_.metric(R"(saves_total{result="failed"})") == 1; }));
  rank.die();
  ASSERT_TRUE(eventually([&] { return node_.metric("storage_outages") == 1; }));
  const Rank restart(node_, {directory_});
  EXPECT_EQ(must(restart.restore()).step, 2);
  EXPECT_TRUE(fails(restart->close(Ending::kFinished), Code::kStorageError, "step 2"));

  node_.mend();
  EXPECT_TRUE(eventually([&] { return stored() == "2 committed, 1 committed"; }));
}

TEST_F(Crash, AStepWhosePartsAreAllDurableIsRestoredAndItsCommitFinished) {
  for (const bool restores_first : {true, false}) {
    std::filesystem::remove_all(directory_);
    Rank rank(node_, {directory_});
    must(rank.commit(1, 1));
    node_.fault("hold create .metadata");
    rank.save(2, 2);
    node_.await_fault();
    node_.kill_with(rank);
    node_.mend();
    ASSERT_EQ(stored(), "2 written, 1 committed");

    if (restores_first) {
      EXPECT_EQ(load(), (Loaded{2, 2}));
      EXPECT_EQ(stored(), "2 committed, 1 committed");
    } else {
      must(Rank(node_, {directory_}).commit(3, 3));
      EXPECT_EQ(stored(), "3 committed, 2 committed, 1 committed");
    }
  }
}

TEST_F(Crash, ARestartOnAnotherNodeWaitsForTheStepThatTheFirstIsStillWriting) {
  const Node first;
  Rank rank(first, {directory_});
  must(rank.commit(1, 1));
  first.fault("hold write .distcp");
  rank.save(2, 2);
  rank.die();
  const auto is_finishing = [&] {
    const auto leases = must(LeaseWatch(local_file_system(), directory_, "none").observe());
    return leases.size() == 1 && leases[0].lease.is_finishing;
  };
  ASSERT_TRUE(eventually(is_finishing));

  auto restart = std::async(std::launch::async, [&] { return load(); });
  EXPECT_EQ(restart.wait_for(200ms), std::future_status::timeout);
  first.mend();
  EXPECT_EQ(restart.get(), (Loaded{2, 2}));
}

TEST_F(Crash, ForkedChildSavesOnItsOwnAndLeavesItsParentAlone) {
#if defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "TSan cannot follow a child that starts threads after a threaded parent's fork";
#endif
  Rank parent(node_, {directory_});
  must(parent.commit(1, 1));
  auto filling = must(parent.fill(2, 2));
  run_until_killed([&] {
    if (!fails(parent.try_save(9, 9), Code::kInvalidArgument, "forked")) {
      return;
    }
    must(parent->close(Ending::kFinished));
    filling = nullptr;
    parent.die();
    must(Rank(node_, {folder_.path() / "other"}).commit(1, 7));
    ::raise(SIGKILL);
  });

  must(filling->seal());
  must(wait(filling));
  EXPECT_EQ(load(), (Loaded{2, 2}));
}

}  // namespace
}  // namespace stoker::checkpoint
