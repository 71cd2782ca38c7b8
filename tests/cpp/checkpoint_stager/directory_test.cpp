#include <fstream>

#include "services/client/checkpoint/snapshot.h"
#include "services/contracts/checkpoint/file_names.h"
#include "tests/cpp/checkpoint_stager/job.h"

namespace stoker::checkpoint {
namespace {

namespace fs = std::filesystem;

class Directory : public Job {
 protected:
  /// Each step holds its own number.
  void run(WriterOptions options, std::initializer_list<int64_t> steps) {
    options.directory = directory_;
    const Rank rank(node_, options);
    rank->allow_overwrite();
    for (const int64_t step : steps) {
      rank.save(step, static_cast<float>(step));
    }
    must(rank->close(Ending::kFinished));
  }

  [[nodiscard]] std::vector<Error> verify(int64_t number) const {
    const auto step =
        must(find_stored_step(local_file_system(), directory_ / step_directory_name(number)));
    const auto snapshot = Snapshot::open(local_file_system(), step.value(), std::nullopt);
    return snapshot ? (*snapshot)->verify({}) : std::vector{snapshot.error()};
  }

  /// Step 2 must fail with `text`, offline too, and step 1 be offered.
  void expect_damage(const std::string& text) {
    std::vector<float> data(kElements);
    EXPECT_TRUE(fails(restore(data, 2), Code::kCorrupt, text));
    ASSERT_EQ(verify(2).size(), 1);
    EXPECT_TRUE(fails(Status(verify(2)[0]), Code::kCorrupt, text));
    EXPECT_TRUE(verify(1).empty());
    const Restored restored = must(restore(data)).value();
    EXPECT_EQ(restored.step, 1);
    EXPECT_EQ(restored.passed_over.size(), 1);
    ASSERT_EQ(warnings_.size(), 1);
    EXPECT_NE(warnings_[0].find(text), std::string::npos) << warnings_[0];
    EXPECT_EQ(data, std::vector<float>(kElements, 1));
  }
};

TEST_F(Directory, KeepsTheNewestAndEveryNth) {
  run({.keep = 2, .keep_every = 3}, {1, 2, 3, 4, 5, 6, 7, 8});
  EXPECT_EQ(stored(), "8 committed, 7 committed, 6 committed, 3 committed");
  EXPECT_EQ(must(local_file_system().list(directory_ / ".stoker")).size(), 2)
      << "the id and the owner";
}

TEST_F(Directory, AfterARewindNewestMeansLastSavedAndHigherStepsArePrunedFirst) {
  run({.keep = 3}, {10, 20, 30});
  run({.keep = 3}, {11});
  EXPECT_EQ(load(), (Loaded{11, 11}));
  EXPECT_EQ(load(30), (Loaded{30, 30}));
  EXPECT_EQ(stored(), "11 committed, 30 committed, 10 committed");
  run({.keep = 3}, {12});
  EXPECT_EQ(stored(), "12 committed, 11 committed, 10 committed");
}

TEST_F(Directory, ASaveIsNewestThoughAnEarlierOneCameFromAHostWhoseClockRanFast) {
  run({}, {1});
  Manifest manifest = must(read_manifest(local_file_system(), directory_ / "step-1"));
  manifest.save.saved_at += Duration(24h).count();
  std::ofstream(directory_ / "step-1" / kManifestName) << encode_manifest(manifest);
  run({.keep = 1}, {2});
  EXPECT_EQ(stored(), "2 committed");
}

TEST_F(Directory, PruningLeavesAUsersOwnFiles) {
  run({}, {1});
  std::ofstream(directory_ / "step-1/tokenizer.json") << "{}";
  run({.keep = 1}, {2});
  EXPECT_EQ(files_of(1), std::vector<std::string>{"tokenizer.json"});
  EXPECT_EQ(stored(), "2 committed");
}

TEST_F(Directory, FirstSaveAtOrBelowAnExistingStepIsRefused) {
  run({}, {5});
  const Rank forgetful(node_, {directory_});
  EXPECT_TRUE(fails(forgetful.try_save(5, 0), Code::kAlreadyExists, "already holds step 5"));
  EXPECT_TRUE(fails(forgetful.try_save(0, 0), Code::kAlreadyExists, "already holds step 5"));
  must(Rank(node_, {directory_}).commit(6, 6));
  EXPECT_EQ(load(5), (Loaded{5, 5}));
}

TEST_F(Directory, SecondWriterIsRefusedOnAnyNodeUntilTheFirstHasGone) {
  const Node other;
  Rank first(node_, {directory_});
  must(first.commit(1, 1));
  fs::create_directory_symlink(directory_, folder_.path() / "link");
  const Rank here(node_, {folder_.path() / "link/"});
  const Rank there(other, {directory_});
  EXPECT_TRUE(fails(here.try_save(2, -2), Code::kAlreadyExists, "another job"));
  EXPECT_TRUE(fails(there.try_save(2, -2), Code::kAlreadyExists, "another job"));
  EXPECT_EQ(load(), (Loaded{1, 1}));
  must(first.commit(2, 2));

  first.die();
  must(there.commit(3, 3));
}

TEST_F(Directory, ANewExperimentNeverResumesADeletedOne) {
  Rank old(node_, {directory_});
  must(old.commit(7, 7));
  old.save(8, 8, false);
  fs::remove_all(directory_);
  fs::create_directory(directory_);
  EXPECT_EQ(load(), Loaded());
  old.die();
  EXPECT_EQ(load(), Loaded());
  EXPECT_TRUE(fs::is_empty(directory_));

  must(Rank(node_, {directory_}).commit(0, 1));
  EXPECT_EQ(load(), (Loaded{0, 1}));
}

TEST_F(Directory, WritesPendingForADeletedDirectoryAreDroppedAndTheNextSaveStartsAfresh) {
  const Rank rank(node_, {directory_});
  node_.fault("hold write .distcp");
  const auto running = rank.save(1, 1);
  const auto queued = rank.save(2, 2);
  node_.await_fault();
  fs::remove_all(directory_);
  node_.mend();
  EXPECT_TRUE(fails(wait(running), Code::kNotFound, "was deleted"));
  EXPECT_TRUE(fails(wait(queued), Code::kNotFound, "was deleted"));
  EXPECT_FALSE(fs::exists(directory_));

  must(rank.commit(3, 3));
  EXPECT_EQ(stored(), "3 committed");
}

TEST_F(Directory, AStepDeletedByHandIsNotRestoredFromMemory) {
  Rank rank(node_, {directory_});
  must(rank.commit(1, 1));
  must(rank.commit(2, 2));
  rank.die();
  fs::remove_all(directory_ / "step-2");
  EXPECT_EQ(load(), (Loaded{1, 1}));
}

TEST_F(Directory, ReadOnlyDirectoryIsAnErrorThatNamesIt) {
  fs::create_directory(directory_);
  fs::permissions(directory_, fs::perms::owner_read | fs::perms::owner_exec);
  const Rank rank(node_, {directory_});
  EXPECT_TRUE(fails(rank.commit(1, 1), Code::kPermissionDenied, directory_.native()));
  fs::permissions(directory_, fs::perms::owner_all);
  must(rank.commit(2, 2));
  fs::permissions(directory_, fs::perms::owner_read | fs::perms::owner_exec);
  EXPECT_TRUE(fails(rank.commit(3, 3), Code::kPermissionDenied, (directory_ / "step-3").native()));
  fs::permissions(directory_, fs::perms::owner_all);
}

TEST_F(Directory, FlippedPayloadByteIsNamedByFileAndTensor) {
  run({}, {1, 2});
  flip_byte(data_file(2), 5000);
  expect_damage("'w' fails its checksum in " + data_file(2).native());
}

TEST_F(Directory, TruncatedFileIsNamedWithTheTensorThatItCuts) {
  run({}, {1, 2});
  const uintmax_t size = fs::file_size(data_file(2));
  fs::resize_file(data_file(2), 5000);
  expect_damage(fmt::format("{} is truncated: it has 5000 of its {} bytes, and ends within 'w'",
                            data_file(2), size));
}

TEST_F(Directory, MissingFileIsDamage) {
  run({}, {1, 2});
  fs::remove(data_file(2));
  expect_damage(data_file(2).native());
}

TEST_F(Directory, DamagedManifestIsPassedOverOpenly) {
  run({}, {1, 2});
  flip_byte(directory_ / "step-2" / kManifestName, 40);
  expect_damage("stoker.json");
}

TEST_F(Directory, VerifyFindsAChangeToAnyByteOfAnyFile) {
  must(Rank(node_, {directory_}, 4).commit(1, 1));
  for (const std::string& name : files_of(1)) {
    const Path path = directory_ / "step-1" / name;
    for (uint64_t offset = 0; offset < fs::file_size(path); offset += 3) {
      flip_byte(path, offset);
      EXPECT_FALSE(verify(1).empty()) << name << " at " << offset;
      flip_byte(path, offset);
    }
  }
  EXPECT_TRUE(verify(1).empty());
}

TEST_F(Directory, RestoreFailsIfNoStepIsIntact) {
  run({}, {1});
  flip_byte(data_file(1), 5000);
  std::vector<float> data(kElements);
  EXPECT_TRUE(fails(restore(data), Code::kCorrupt,
                    "no checkpoint in " + directory_.native() + " is intact"));
}

TEST_F(Directory, AReaderFinishesAStepThatIsPrunedMeanwhile) {
  run({}, {1});
  const Step step = stored_steps(directory_).at(0);
  const auto snapshot = must(Snapshot::open(local_file_system(), step, std::nullopt));
  run({.keep = 1}, {2});

  std::vector<float> data(kElements);
  must(snapshot->read(std::array{ReadRequest{"w", reinterpret_cast<std::byte*>(data.data())}}, 0));
  EXPECT_EQ(data, std::vector<float>(kElements, 1));
  EXPECT_TRUE(
      fails(Snapshot::open(local_file_system(), step, std::nullopt), Code::kNotFound, "pruned"));
}

TEST_F(Directory, AnArchiveTakesTheModeOfTheFileThatItReplaces) {
  const Rank rank(node_, {});
  const Path path = folder_.path() / "model.pt";
  const auto private_mode =
      std::filesystem::perms::owner_read | std::filesystem::perms::owner_write;
  must(local_file_system().replace(path, {}, Durability::kUnsynced));
  std::filesystem::permissions(path, private_mode);

  const auto save =
      must(rank->begin({.plan = must(Plan::make(rank.plan().items(), Container::kArchive)),
                        .target = FileTarget{path}}));
  EXPECT_TRUE(fails(wait(save), Code::kInvalidArgument, "model.pt has not been sealed"));
  must(save->seal());
  must(wait(save));
  EXPECT_GT(std::filesystem::file_size(path), 0);
  EXPECT_EQ(std::filesystem::status(path).permissions(), private_mode);
}

TEST_F(Directory, ASaveToAPathOfItsOwnReplacesWhatWasThereAndTouchesNothingElse) {
  const Rank rank(node_, {});
  const auto plan = must(Plan::make({{.key = "note", .kind = Kind::kBytes}}));
  for (const std::string_view note : {"first", "the second"}) {
    const auto save = must(rank->begin({.step = 4,
                                        .plan = plan,
                                        .values = {&note, 1},
                                        .target = FolderTarget{directory_ / "best"}}));
    must(save->seal());
    must(wait(save));
  }
  const Step step =
      must(find_step(node_.stack(), local_file_system(), directory_ / "best")).value();
  EXPECT_TRUE(step.in_memory);
  const auto snapshot = must(Snapshot::open(local_file_system(), step, std::nullopt));
  EXPECT_EQ(must(snapshot->values(std::vector<std::string>{"note"}, 0)).at(0), "the second");
  EXPECT_EQ(must(local_file_system().list(directory_)), std::vector<std::string>{"best"});
  EXPECT_EQ(must(local_file_system().list(step.path)).size(), 4);
}

}  // namespace
}  // namespace stoker::checkpoint
