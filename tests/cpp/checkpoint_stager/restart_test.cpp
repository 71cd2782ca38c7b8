#include <algorithm>
#include <future>
#include <thread>

#include "services/contracts/checkpoint/control_files.h"
#include "services/contracts/checkpoint/file_names.h"
#include "tests/cpp/checkpoint_stager/job.h"

namespace stoker::checkpoint {
namespace {

/// A job has stored step 1, and died while storage was stalled on its step 2.
class Restart : public Job {
 protected:
  void die_in_mid_write(uint64_t keep_every = 0) {
    Rank killed(node_, {.directory = directory_, .keep_every = keep_every});
    must(killed.commit(1, 1));
    node_.fault("hold write step-2/");
    killed.save(2, 2);
    node_.await_fault();
    killed.die();
    ASSERT_TRUE(eventually([&] {
      const auto leases = must(LeaseWatch(local_file_system(), directory_, "none").observe());
      return leases.size() == 1 && leases[0].lease.is_finishing;
    }));
  }

  /// Returns a restart that has restored step 2 before it is stored.
  Rank restart(WriterOptions options = {}) {
    options.directory = directory_;
    Rank rank(node_, options);
    EXPECT_EQ(must(rank.restore()).step, 2);
    EXPECT_EQ(stored(), "1 committed, 2 incomplete");
    return rank;
  }

  /// Checks that `call` does not end while storage is stalled, and returns what it gives
  /// afterwards.
  template <class Call>
  auto once_storage_goes_on(const Call& call) {
    auto result = std::async(std::launch::async, call);
    EXPECT_EQ(result.wait_for(200ms), std::future_status::timeout);
    node_.mend();
    return result.get();
  }
};

TEST_F(Restart, RestoresAndSavesWhileTheDeadJobsStepIsBeingWritten) {
  die_in_mid_write();
  const Rank rank = restart({.keep = 2});
  const auto save = rank.save(3, 3);
  EXPECT_EQ(stored(), "1 committed, 2 incomplete");

  must(once_storage_goes_on([&] { return wait(save); }));
  must(rank->close(Ending::kFinished));
  EXPECT_EQ(stored(), "3 committed, 2 committed");
  EXPECT_EQ(load(2), (Loaded{2, 2}));
}

TEST_F(Restart, ItsLastStepIsWrittenThoughALostSaveOfTheJobBeforeIsStillBeingPolled) {
  Rank lone(node_, {.directory = directory_, .attempt = new_attempt(), .rank = 1, .world_size = 2});
  lone.save(1, 1);
  ASSERT_TRUE(eventually([&] { return stored() == "1 incomplete"; }));
  lone.die();

  // Its commit removes that part. The next poll then asks whose the directory is, in the queue.
  Rank second(node_, {.directory = directory_});
  must(second.restore());
  must(second.commit(1, 10));
  std::this_thread::sleep_for(100ms);
  second.save(2, 20);
  second.die();
  EXPECT_TRUE(eventually([&] { return stored() == "2 committed, 1 committed"; }));
}

TEST_F(Restart, ItsSavesNeverTakeTheSlotThatIsBeingWritten) {
  die_in_mid_write();
  const Rank rank = restart({.slots = 3});
  for (int step = 3; step < 9; ++step) {
    rank.save(step, static_cast<float>(step), false);
  }
  node_.mend();
  EXPECT_EQ(load(2), (Loaded{2, 2}));
  EXPECT_EQ(must(rank.restore()).step, 8);
}

TEST_F(Restart, ItsSaveOfTheSameStepReplacesTheDeadJobs) {
  die_in_mid_write();
  const Rank rank = restart();
  const auto save = rank.save(2, 20);
  node_.mend();
  must(wait(save));
  must(rank->close(Ending::kFinished));
  EXPECT_EQ(load(), (Loaded{2, 20}));
  EXPECT_EQ(files_of(2).size(), 4);
}

TEST_F(Restart, OneThatSavesNothingClosesOnlyOnceTheStepIsStored) {
  die_in_mid_write();
  const Rank rank = restart();
  must(once_storage_goes_on([&] { return rank->close(Ending::kFinished); }));
  EXPECT_EQ(stored(), "2 committed, 1 committed");
}

TEST_F(Restart, AWriteThatFailsLaterFailsTheCloseAndIsTriedAgain) {
  die_in_mid_write();
  const Rank rank = restart();
  node_.fault("fail write step-2/");
  EXPECT_TRUE(fails(rank->close(Ending::kFinished), Code::kStorageError, "step 2 was restored"));

  node_.mend();
  ASSERT_TRUE(eventually([&] { return stored() == "2 committed, 1 committed"; }));
  EXPECT_EQ(load(), (Loaded{2, 2}));
}

TEST_F(Restart, OneThatHasSavedIsWarnedOfAWriteThatFailsLater) {
  die_in_mid_write();
  const Rank rank = restart();
  const auto save = rank.save(3, 3);
  node_.fault("fail write step-2/");
  must(wait(save));
  EXPECT_TRUE(std::ranges::any_of(rank->take_warnings(), [](const std::string& warning) {
    return warning.starts_with("step 2, which an earlier job left in memory, is not in storage");
  }));
  EXPECT_EQ(load(), (Loaded{3, 3}));
}

TEST_F(Restart, AStepThatIsLostWithItsStagerFailsTheClose) {
  die_in_mid_write();
  const Rank rank = restart();
  node_.kill();
  EXPECT_TRUE(fails(rank->close(Ending::kFinished), Code::kUnavailable, "neither there nor"));
}

TEST_F(Restart, ASecondDeathBeforeTheFirstStepIsStoredLosesNeither) {
  die_in_mid_write();
  Rank rank = restart();
  rank.save(3, 3);
  rank.die();
  EXPECT_EQ(once_storage_goes_on([&] { return load(); }), (Loaded{3, 3}));
  EXPECT_EQ(stored(), "3 committed, 2 committed, 1 committed");
}

TEST_F(Restart, ARivalIsRefusedBeforeTheRestartIsTheOwner) {
  die_in_mid_write();
  const Rank first = restart();
  const Rank second = restart();
  const auto save = first.save(3, 3);
  EXPECT_TRUE(fails(second.try_save(3, 30), Code::kAlreadyExists, "another job is saving"));
  node_.mend();
  must(wait(save));
  EXPECT_EQ(load(), (Loaded{3, 3}));
}

TEST_F(Restart, TheFirstSaveWaitsForAStepThatKeepEveryKeeps) {
  die_in_mid_write(2);
  const Rank rank = restart();
  must(once_storage_goes_on([&] { return rank.try_save(3, 3); }));
  EXPECT_EQ(load(2), (Loaded{2, 2}));
}

TEST_F(Restart, AJobThatHasNotRestoredCannotSaveBelowTheStepThatIsBeingWritten) {
  die_in_mid_write();
  const Rank rank(node_, {directory_});
  EXPECT_TRUE(fails(once_storage_goes_on([&] { return rank.try_save(2, 20); }),
                    Code::kAlreadyExists, "already holds step 2"));
}

}  // namespace
}  // namespace stoker::checkpoint
