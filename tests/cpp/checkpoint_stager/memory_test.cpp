#include <sys/resource.h>

#include <fstream>
#include <future>

#include "services/client/checkpoint/snapshot.h"
#include "tests/cpp/checkpoint_stager/job.h"

namespace stoker::checkpoint {
namespace {

constexpr int64_t kFloatsPerMebibyte = 1 << 18;

using Slots = Job;

class Budget : public Job {
 protected:
  Budget() : Job("memory_budget = \"17.6 MiB\"") {}
};

class Lifetime : public Job {
 protected:
  Lifetime() : Job("snapshot_lifetime = \"300ms\"") {}
};

double status_bytes(pid_t pid, const std::string& field) {
  std::ifstream status(fmt::format("/proc/{}/status", pid));
  std::string word;
  while (status >> word && word != field) {
  }
  double kibibytes = -1;
  status >> kibibytes;
  return kibibytes * 1024;
}

size_t descriptor_count(pid_t pid) {
  return must(local_file_system().list(fmt::format("/proc/{}/fd", pid))).size();
}

TEST_F(Slots, SaveWaitsForStalledStorageAndEachStepKeepsItsOwnValues) {
  const Rank rank(node_, {directory_});
  node_.fault("hold write .distcp");
  rank.save(100, 100);
  rank.save(101, 101);
  auto third = std::async(std::launch::async, [&] { return rank.commit(102, 102); });
  node_.await_fault();
  EXPECT_EQ(third.wait_for(100ms), std::future_status::timeout);
  node_.mend();
  must(third.get());
  must(rank->close(Ending::kFinished));

  for (const int step : {100, 101, 102}) {
    EXPECT_EQ(load(step), (Loaded{step, static_cast<float>(step)}));
  }
}

TEST_F(Slots, SaveIsOpenlySkippedIfThatIsThePolicy) {
  const Rank rank(node_, {.directory = directory_, .skip_when_behind = true});
  node_.fault("hold write .distcp");
  rank.save(100, 100);
  const auto second = rank.save(101, 101);
  const auto third = rank.save(102, 102);
  EXPECT_EQ(third->state(), SaveState::kSkipped);
  EXPECT_TRUE(fails(wait(third), Code::kOverloaded, "step 102 was skipped"));
  node_.mend();
  must(wait(second));
  must(rank.commit(103, 103));

  must(rank->close(Ending::kFinished));
  EXPECT_EQ(stored(), "103 committed, 101 committed, 100 committed");
  EXPECT_EQ(node_.metric(R"(saves_total{result="skipped"})"), 1);
}

TEST_F(Slots, MemoryOnlyStepsGoOnWhileStorageIsStalled) {
  const Rank rank(node_, {.directory = directory_, .slots = 3});
  node_.fault("hold write .distcp");
  rank.save(100, 100);
  const auto replaced = rank.save(101, 101, false);
  for (int step = 102; step < 110; ++step) {
    rank.save(step, static_cast<float>(step), false);
  }
  node_.mend();
  EXPECT_TRUE(fails(wait(replaced), Code::kOverloaded, "memory only"));

  must(rank->close(Ending::kFinished));
  EXPECT_EQ(stored(), "109 committed, 100 committed");
  EXPECT_EQ(load(100), (Loaded{100, 100}));
}

TEST_F(Slots, WaitingForAMemoryOnlyStepMakesItDurable) {
  const Rank rank(node_, {directory_});
  const auto save = rank.save(1, 1, false);
  EXPECT_EQ(load(), (Loaded{1, 1}));
  EXPECT_EQ(stored(), "");
  must(wait(save));
  EXPECT_EQ(stored(), "1 committed");
}

TEST_F(Slots, ReservedSlotsServeEverySaveAndTheRestartToo) {
  Rank rank(node_, {.directory = directory_, .keep = 1});
  rank->reserve(rank.plan(), {});
  ASSERT_TRUE(eventually([&] { return rank->slots().size() == 2; }));
  EXPECT_FALSE(std::filesystem::exists(directory_));
  must(rank.commit(0, 0));
  const size_t descriptors = descriptor_count(node_.pid());
  for (int step = 1; step < 50; ++step) {
    rank.save(step, 0);
  }
  must(rank.commit(50, 0));
  EXPECT_TRUE(eventually([&] { return descriptor_count(node_.pid()) <= descriptors; }));
  rank.die();

  const Rank restarted(node_, {directory_});
  restarted->reserve(restarted.plan(), {});
  ASSERT_TRUE(eventually([&] { return restarted->slots().size() == 2; }));
  EXPECT_EQ(load(), (Loaded{50, 0}));
  EXPECT_TRUE(from_memory_);
  must(restarted.commit(51, 0));
  EXPECT_EQ(node_.metric("slots_made_total"), 2);
  must(restarted->close(Ending::kFinished));
  EXPECT_EQ(node_.slot_bytes(), 0);
}

TEST_F(Slots, DamageInMemoryIsCaughtAndStorageServesInstead) {
  const Rank rank(node_, {directory_});
  const auto save = must(rank.fill(1, 1));
  const auto slot = save->slot();
  must(save->seal());
  must(wait(save));
  slot->memory.bytes()[rank.plan().tensors()[0].offset + 17] ^= std::byte{4};

  EXPECT_EQ(load(), (Loaded{1, 1}));
  EXPECT_FALSE(from_memory_);
}

TEST_F(Slots, TensorsThatTheClientPutInPlaceItselfAreChecksummedByTheStager) {
  const Rank rank(node_, {directory_}, 3 * kFloatsPerMebibyte);
  Item other = rank.plan().items()[0];
  other.key = "copied";
  const auto plan = must(Plan::make({rank.plan().items()[0], other}));
  const std::vector<float> data(3 * kFloatsPerMebibyte, 7);
  const ByteView bytes = std::as_bytes(std::span(data));
  const auto save = must(rank->begin({.step = 1, .plan = plan}));
  std::ranges::copy(bytes, save->slot()->memory.data() + plan->tensors()[0].offset);
  must(save->copy(std::array<const std::byte*, 2>{nullptr, bytes.data()}, 0));
  must(save->seal());
  must(rank->close(Ending::kFinished));

  EXPECT_EQ(load({}, std::ssize(data)), (Loaded{1, 7}));
  const Step step = stored_steps(directory_).at(0);
  EXPECT_TRUE(must(Snapshot::open(local_file_system(), step, std::nullopt))->verify({}).empty());
}

TEST_F(Slots, AReaderNeitherHoldsUpTheWriterNorSeesItsLaterSaves) {
  const Rank rank(node_, {directory_});
  rank.save(1, 1, false);
  const Step step = must(list_steps(node_.stack(), local_file_system(), directory_)).steps.at(0);
  const auto snapshot = must(Snapshot::open(local_file_system(), step, node_.stack()));
  for (int later = 2; later < 6; ++later) {
    rank.save(later, 9, false);
  }

  std::vector<float> data(kElements);
  must(snapshot->read(std::array{ReadRequest{"w", reinterpret_cast<std::byte*>(data.data())}}, 0));
  EXPECT_EQ(data, std::vector<float>(kElements, 1));
}

TEST_F(Slots, RefusalToLockIsReportedAndSavesGoOn) {
  const rlimit nothing{0, 0};
  ASSERT_EQ(::prlimit(node_.pid(), RLIMIT_MEMLOCK, &nothing, nullptr), 0);
  const Rank rank(node_, {directory_});
  must(rank.commit(1, 1));

  EXPECT_NE(rank->slots().at(0)->lock_refusal.find("memlock limit"), std::string::npos);
  EXPECT_EQ(node_.metric(R"(slot_bytes{locked="true"})"), 0);
  EXPECT_GT(node_.metric(R"(slot_bytes{locked="false"})"), 0);
}

TEST_F(Slots, LockedBytesAreWhatTheSystemCharges) {
  const Rank rank(node_, {.directory = directory_, .slots = 1});
  must(rank.commit(1, 1));
  if (!rank->slots().at(0)->lock_refusal.empty()) {
    GTEST_SKIP() << "nothing can be locked here";
  }
  EXPECT_EQ(node_.metric(R"(slot_bytes{locked="true"})"), status_bytes(node_.pid(), "VmLck:"));
}

TEST_F(Slots, TenThousandTensorsNeedFewDescriptors) {
  const rlimit few{256, 256};
  ASSERT_EQ(::prlimit(node_.pid(), RLIMIT_NOFILE, &few, nullptr), 0);
  rlimit own{};
  ASSERT_EQ(::getrlimit(RLIMIT_NOFILE, &own), 0);
  const rlimit lowered{few.rlim_cur, own.rlim_max};
  ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &lowered), 0);
  std::vector<int32_t> values(10000);
  std::vector<NamedTensor> tensors;
  for (int32_t& value : values) {
    value = static_cast<int32_t>(tensors.size());
    tensors.push_back({std::to_string(value),
                       {.data = &value, .ndim = 0, .dtype = dlpack::data_type_of<int32_t>()}});
  }
  const std::vector<int32_t> saved = values;
  Checkpointer checkpointer = must(Checkpointer::open(node_.stack(), directory_));
  must(must(checkpointer.save(1, tensors)).wait());
  EXPECT_LT(descriptor_count(node_.pid()), 64);
  EXPECT_LT(descriptor_count(::getpid()), 64);
  must(checkpointer.close());

  values.assign(values.size(), -1);
  must(checkpointer.restore(tensors));
  EXPECT_EQ(values, saved);
  EXPECT_EQ(files_of(1).size(), 4);
  EXPECT_EQ(::setrlimit(RLIMIT_NOFILE, &own), 0);
}

TEST_F(Budget, TensorJustOverAPowerOfTwoFitsInTenPercentMore) {
  const int64_t elements = (16 * kFloatsPerMebibyte) + 1;
  const Rank rank(node_, {directory_}, elements);
  rank.save(1, 1, false);
  must(rank.commit(2, 2));

  EXPECT_LE(node_.slot_bytes(), node_.metric("memory_budget_bytes"));
  // The kernel's count may lag by a few pages for each CPU.
  EXPECT_NEAR(node_.slot_bytes(), status_bytes(node_.pid(), "RssShmem:"), 512 << 10);
  EXPECT_EQ(load(1, elements), (Loaded{1, 1})) << "the only slot was reused before it was stored";
}

TEST_F(Budget, StateBeyondTheBudgetIsWrittenStraightThroughWithOneWarning) {
  const int64_t elements = (40 * kFloatsPerMebibyte) + 3;
  const Rank rank(node_, {directory_}, elements);
  rank.save(1, 1, false);
  must(rank.commit(2, 2));

  const std::vector<std::string> warnings = rank->take_warnings();
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_NE(warnings[0].find("a slot needs 40 MiB and 17.6 MiB of the stager's 17.6 MiB budget"),
            std::string::npos)
      << warnings[0];
  EXPECT_EQ(node_.metric("slots_made_total"), 0);
  EXPECT_EQ(load(1, elements), (Loaded{1, 1}));
  EXPECT_EQ(load({}, elements), (Loaded{2, 2}));
  const Step step = stored_steps(directory_).at(0);
  EXPECT_TRUE(must(Snapshot::open(local_file_system(), step, std::nullopt))->verify({}).empty());
}

TEST_F(Budget, AJobGivesUpItsSecondSlotForAnothersFirstButNeverItsLast) {
  const int64_t elements = 8 * kFloatsPerMebibyte;
  Rank first(node_, {directory_}, elements);
  must(first.commit(1, 1));
  must(first.commit(2, 2));
  const Rank second(node_, {folder_.path() / "second"}, elements);
  must(second.commit(1, 1));
  const Rank third(node_, {folder_.path() / "third"}, elements);
  must(third.commit(1, 1));
  EXPECT_TRUE(third->slots().empty());
  must(first.commit(3, 3));

  first.die();
  ASSERT_TRUE(eventually([&] { return node_.metric("orphaned_bytes") > 0; }));
  must(third.commit(2, 2));
  EXPECT_EQ(third->slots().size(), 1);
  EXPECT_EQ(load({}, elements), (Loaded{3, 3}));
}

TEST_F(Lifetime, DeadJobsMemoryIsListedAndThenReclaimed) {
  for (int round = 0; round < 4; ++round) {
    Rank rank(node_, {directory_}, kFloatsPerMebibyte);
    rank.save(round, 1, false);
    EXPECT_TRUE(
        must(list_steps(node_.stack(), local_file_system(), directory_)).steps.at(0).in_memory);
    auto unsealed = must(rank.fill(99, 2));
    if (round == 1) {
      node_.kill();
    }
  }
  EXPECT_TRUE(eventually([&] { return node_.slot_bytes() == 0; }));
  EXPECT_TRUE(eventually([&] { return status_bytes(node_.pid(), "RssShmem:") < 512 << 10; }));
  EXPECT_EQ(load({}, kFloatsPerMebibyte), (Loaded{3, 1}));
  EXPECT_FALSE(from_memory_);
}

}  // namespace
}  // namespace stoker::checkpoint
