// Old steps that listings leave unopened must not change what is restored, or have more pruned.

#include <algorithm>
#include <fstream>
#include <random>

#include "services/contracts/checkpoint/control_files.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/step_policy.h"
#include "tests/cpp/checkpoint_stager/job.h"

namespace stoker::checkpoint {
namespace {

/// A directory in which a job has kept the steps from 1 to 40.
class ManySteps : public Job {
 protected:
  ManySteps() { run_job(1, 40); }

  void run_job(int64_t first, int64_t last, WriterOptions options = {}) const {
    options.directory = directory_;
    const Rank rank(node_, options);
    must(rank.restore());
    for (int64_t step = first; step <= last; ++step) {
      must(rank.commit(step, static_cast<float>(step)));
    }
    must(rank->close(Ending::kFinished));
    must(await_queued_writes(node_.stack(), directory_));
  }

  [[nodiscard]] size_t steps_opened() const {
    return must(list_directory(local_file_system(), directory_, StepNames::kAny,
                               ListingScope::recent()))
        .steps.size();
  }

  void damage(int64_t step) const {
    const Part part =
        must(read_index(local_file_system(), data_file(step).replace_extension(kIndexSuffix)));
    flip_byte(data_file(step), part.layout.records[0].payload.offset);
  }
};

TEST_F(ManySteps, ARestoreAndASaveOpenOnlyTheRecentOnes) {
  // A restore that opened this one would fail, since it might be the newest.
  const Path manifest = directory_ / "step-10" / kManifestName;
  const auto date = std::filesystem::last_write_time(manifest.parent_path());
  std::filesystem::remove(manifest);
  std::filesystem::create_symlink(kManifestName, manifest);
  std::filesystem::last_write_time(manifest.parent_path(), date);
  EXPECT_EQ(load(), (Loaded{40, 40}));
  EXPECT_EQ(load(11), (Loaded{11, 11}));

  node_.watch_reads();
  run_job(41, 60, {.keep = 2, .keep_every = 1});
  EXPECT_GT(node_.count_reads("* */step-40/*"), 0);
  EXPECT_EQ(node_.count_reads("* */step-1[0-9]*"), 0);
  EXPECT_LE(steps_opened(), 2 * kRecentSteps + 1);
  EXPECT_EQ(load(), (Loaded{60, 60}));
}

TEST_F(ManySteps, AnOldStepThatIsSavedAgainIsTheNewest) {
  const Rank rank(node_, {directory_});
  must(rank.restore());
  must(rank.commit(10, 99));
  must(rank->close(Ending::kFinished));
  EXPECT_EQ(load(), (Loaded{10, 99}));
}

TEST_F(ManySteps, SoIsOneThatAnEarlierReleaseSavedAgain) {
  // Such a release leaves the record as it was.
  const Path record = directory_ / kControlName / "settled.json";
  const std::string before = must(read_file(local_file_system(), record, mebibytes(1)));
  run_job(10, 10);
  must(local_file_system().replace(record, bytes_of(before), Durability::kUnsynced));
  EXPECT_EQ(load(), (Loaded{10, 10}));

  const Rank next(node_, {directory_});
  must(next.restore());
  next.save(11, 11, false);  // This claims the directory, and stores nothing.
  EXPECT_EQ(steps_opened(), 40);
}

TEST_F(ManySteps, SoIsOneThatAnotherProgramPutInItsPlace) {
  const Path other = directory_.native() + "-other";
  const Rank rank(node_, {other});
  must(rank.commit(10, 99));
  must(rank->close(Ending::kFinished));
  std::filesystem::remove_all(directory_ / "step-10");
  std::filesystem::rename(other / "step-10", directory_ / "step-10");
  EXPECT_EQ(load(), (Loaded{10, 99}));
}

TEST_F(ManySteps, ARewindToAnOldStepHolds) {
  const Rank rank(node_, {directory_});
  must(rank.restore());
  must(rank->rewind(10));
  must(rank->close(Ending::kFinished));
  EXPECT_EQ(load(), (Loaded{10, 10}));
}

TEST_F(ManySteps, ARestoreFallsBackOnTheOldOnes) {
  for (int64_t step = 40; step > 15; --step) {
    damage(step);
  }
  std::vector<float> data(kElements);
  const Restored restored = must(restore(data)).value();
  EXPECT_EQ(restored.step, 15);
  EXPECT_EQ(restored.passed_over.size(), 25);
  EXPECT_EQ(data[0], 15);
}

TEST_F(ManySteps, AJobThatKeepsFewerPrunesTheOldOnes) {
  run_job(41, 43, {.keep = 30});
  EXPECT_EQ(stored_steps(directory_).size(), 30);
  EXPECT_EQ(stored_steps(directory_).back().save.step, 14);
  run_job(44, 44, {.keep = 2, .keep_every = 20});
  EXPECT_EQ(stored(), "44 committed, 43 committed, 40 committed, 20 committed");
}

TEST_F(ManySteps, AnOldStepThatIsFoundDamagedNoLongerCounts) {
  damage(15);
  std::vector<float> data(kElements);
  EXPECT_TRUE(fails(restore(data, 15), Code::kCorrupt));
  run_job(41, 41, {.keep = 35});
  EXPECT_EQ(stored_steps(directory_).back().save.step, 6);
}

TEST_F(ManySteps, NorDoesOneWhoseFilesWereDeletedByHand) {
  std::filesystem::remove_all(directory_ / "step-15");
  std::filesystem::create_directory(directory_ / "step-15");
  run_job(41, 41, {.keep = 35});
  EXPECT_TRUE(std::filesystem::exists(directory_ / "step-6" / kManifestName));
  EXPECT_FALSE(std::filesystem::exists(directory_ / "step-5"));
}

/// Steps with no data, which a test commits, prunes and settles as a stager would.
class RandomHistory {
 public:
  explicit RandomHistory(unsigned seed) : random_(seed) {
    policy_ = {.keep = std::array<uint64_t, 4>{0, 2, 3, 25}.at(seed % 4),
               .keep_every = std::array<uint64_t, 3>{0, 2, 3}.at(seed % 3),
               .attempt = new_attempt(),
               .ranking = Ranking{"loss"},
               .keep_best = seed % 5};
    write(directory() / kControlName / kOwnerName, policy_.attempt);
  }

  /// Returns whether the listing for pruning omitted any step.
  bool go_on() {
    if (step_ > 1 && one_in(40)) {
      go_back();
    }
    commit(++step_);
    const Listing all = list({});
    const Listing some = list(scope_for_pruning(policy_));
    const std::vector<int64_t> pruned = numbers(steps_to_prune(some, policy_));
    const std::vector<int64_t> needless = numbers(steps_to_prune(all, policy_));
    EXPECT_TRUE(std::ranges::includes(needless, pruned));
    // After going back, the best steps may be omitted ones, and lesser ones are kept in their
    // place.
    EXPECT_LE(needless.size() - pruned.size(), has_gone_back_ ? policy_.keep_best + 1 : 0);
    EXPECT_EQ(list(ListingScope::recent()).steps.at(0).path, all.steps.at(0).path);
    for (const int64_t step : pruned) {
      std::filesystem::remove_all(directory() / step_directory_name(step));
    }
    if (const std::optional<SettledSteps> settled = steps_to_settle(some, policy_)) {
      must(write_settled_steps(local_file_system(), directory(), *settled));
    }
    return !some.omitted.empty();
  }

 private:
  [[nodiscard]] const Path& directory() const { return folder_.path(); }
  bool one_in(unsigned count) { return random_() % count == 0; }

  static void write(const Path& path, std::string_view text) {
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }

  static std::vector<int64_t> numbers(const std::vector<Step>& steps) {
    std::vector<int64_t> found(steps.size());
    std::ranges::transform(steps, found.begin(), [](const Step& step) { return step.save.step; });
    std::ranges::sort(found);
    return found;
  }

  [[nodiscard]] Listing list(const ListingScope& scope) const {
    return must(list_directory(local_file_system(), directory(), StepNames::kOwn, scope));
  }

  void go_back() {
    has_gone_back_ = true;
    const Listing all = list({});
    step_ = all.steps.at(random_() % std::min<size_t>(all.steps.size(), 20)).save.step;
    if (one_in(2)) {
      rewinds_.push_back({step_, ++now_, policy_.attempt});
      write(directory() / kControlName / kRewindsName, encode_rewinds(rewinds_));
      EXPECT_EQ(list(ListingScope::recent()).steps.at(0).save.step, step_);
    }
    step_ += static_cast<int64_t>(random_() % 3);
  }

  void commit(int64_t step) {
    ++now_;
    has_nans_ = has_nans_ != one_in(15);
    const Manifest manifest{
        .save =
            {policy_.attempt, now_, step, 1, now_, {{{"loss", static_cast<int64_t>(random_())}}}},
        .nans = {.keys = std::vector<uint32_t>(has_nans_ ? 1 : 0)}};
    must(unsettle(local_file_system(), directory(), step));
    const Path folder = directory() / step_directory_name(step);
    write(folder / part_file_name(manifest.save, 0, kDataSuffix), "");
    write(folder / part_file_name(manifest.save, 0, kIndexSuffix), "");
    write(folder / kManifestName, encode_manifest(manifest));
  }

  std::mt19937 random_;
  TempDir folder_;
  Retention policy_;
  std::vector<Rewind> rewinds_;
  int64_t step_ = 0;
  uint64_t now_ = 0;
  bool has_nans_ = false;
  bool has_gone_back_ = false;
};

TEST(SettledSteps, NeverHaveMorePrunedInRandomHistories) {
  int short_listings = 0;
  for (unsigned seed = 0; seed < 12 && !HasFailure(); ++seed) {
    RandomHistory history(seed);
    for (int saves = 0; saves < 100 && !HasFailure(); ++saves) {
      SCOPED_TRACE(fmt::format("seed {}, save {}", seed, saves));
      short_listings += static_cast<int>(history.go_on());
    }
  }
  EXPECT_GT(short_listings, 300);
}

}  // namespace
}  // namespace stoker::checkpoint
