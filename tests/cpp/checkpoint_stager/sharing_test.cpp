// Steps that share files: how a part is split, and what a crash or a second writer can do to it.

#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include "checkpoint_stager/sharing/sharing_write.h"
#include "checkpoint_stager/sharing/split.h"
#include "checkpoint_stager/storage/posix_store.h"
#include "services/client/checkpoint/snapshot.h"
#include "services/contracts/checkpoint/file_names.h"
#include "tests/cpp/checkpoint_stager/job.h"

namespace stoker::checkpoint {
namespace {

constexpr OtherTensors kMostlyFrozen{.frozen = 2 * kLeastShared.count / sizeof(float)};

/// Tensors of bytes that change, come and go at random, which are saved with no stager.
class RandomState {
 public:
  explicit RandomState(unsigned seed) : random_(seed) {
    while (tensors_.size() < 12) {
      add();
    }
  }

  void change() {
    const unsigned one_in = 1 + (random_() % 12);
    for (std::string& bytes : tensors_) {
      if (!bytes.empty() && random_() % one_in == 0) {
        ++bytes[random_() % bytes.size()];
      }
    }
    if (random_() % 3 == 0) {
      tensors_.erase(tensors_.begin() + static_cast<ptrdiff_t>(random_() % tensors_.size()));
      add();
    }
  }

  [[nodiscard]] const std::vector<std::string>& tensors() const { return tensors_; }

  /// Each tensor's key is its position. The key "tied" is an alias of the first.
  [[nodiscard]] std::shared_ptr<const Image> image() const {
    std::vector<Item> items;
    for (const std::string& bytes : tensors_) {
      const Shape shape = {std::ssize(bytes)};
      items.push_back({.key = std::to_string(items.size()),
                       .dtype = find_dtype("uint8"),
                       .shape = shape,
                       .piece = Box::whole(shape)});
    }
    items.push_back(items[0]);
    items.back().key = "tied";
    items.back().alias_of = 0;
    items.push_back({.key = "value", .kind = Kind::kBytes});
    const auto plan = must(Plan::make(items));
    const TailSizes sizes{{tensors_[0].size() % 2}, tensors_[1].size() % 3};
    const Bytes size{((must(plan->place(sizes)).file_size / kDirectAlignment) + 2) *
                     kDirectAlignment};
    const auto slot =
        std::make_shared<Slot>(Slot{.memory = must(SharedMemory::create("slot", size))});
    for (size_t i = 0; i < tensors_.size(); ++i) {
      std::memcpy(slot->memory.data() + plan->tensors()[i].offset, tensors_[i].data(),
                  tensors_[i].size());
    }
    const auto image = must(Image::make(slot, plan, sizes, {}));
    image->frame_and_scan(true);
    return image;
  }

 private:
  void add() {
    constexpr std::array<size_t, 4> kLongest = {1, 100, 10'000, 2'000'000};
    // Some tensors are equal to each other.
    const std::string bytes =
        random_() % 5 == 0 ? std::string(600'000, 'z')
                           : std::string(random_() % kLongest.at(random_() % kLongest.size()),
                                         static_cast<char>(random_()));
    tensors_.insert(tensors_.begin() + static_cast<ptrdiff_t>(random_() % (tensors_.size() + 1)),
                    bytes);
  }

  std::mt19937 random_;
  std::vector<std::string> tensors_;
};

class SharingWrite : public ::testing::Test {
 protected:
  [[nodiscard]] PartName part(int64_t step, Author author = Author::kOwnStager) const {
    return {{attempt_, static_cast<uint64_t>(step), step}, 0, author};
  }
  [[nodiscard]] Path folder(int64_t step) const {
    return folder_.path() / step_directory_name(step);
  }

  WriteTotals write(int64_t step, const RandomState& state) {
    return must(write_sharing(store_, folder(step), part(step), state.image(), history_));
  }

  void expect_stored(int64_t step, const RandomState& state) const {
    const Step stored{folder(step), StepStatus::kWritten, part(step).save};
    const auto snapshot = must(Snapshot::open(local_file_system(), stored, std::nullopt));
    for (const Error& problem : snapshot->verify({})) {
      ADD_FAILURE() << problem.message;
    }
    const auto expect_tensor = [&](const std::string& key, const std::string& wanted) {
      std::string found(wanted.size(), '?');
      must(snapshot->read({{{key, reinterpret_cast<std::byte*>(found.data())}}}, 0));
      EXPECT_TRUE(found == wanted) << key << " of step " << step;
    };
    for (size_t i = 0; i < state.tensors().size(); ++i) {
      expect_tensor(std::to_string(i), state.tensors()[i]);
    }
    expect_tensor("tied", state.tensors()[0]);
  }

  TempDir folder_;
  PosixStore store_{local_file_system(), DirectoryView{folder_.path()}};
  PartHistory history_;
  std::string attempt_ = new_attempt();
};

TEST_F(SharingWrite, StoresEveryStepExactlyWhateverChangesAndWhicheverStepsGo) {
  int64_t step = 0;
  int sharing_steps = 0;
  for (unsigned seed = 0; seed < 5; ++seed) {
    RandomState state(seed);
    for (int saves = 0; saves < 15; ++saves, state.change()) {
      const std::shared_ptr<const Image> image = state.image();
      // These images have no client's checksums, so the last write decides whether to look.
      const bool is_split =
          history_.last && history_.expects_unchanged &&
          plan_split(*history_.last, image->plan().items(), image->framed_layout());
      sharing_steps += write(++step, state).shared != Bytes{} ? 1 : 0;
      std::filesystem::remove_all(folder(step - 1));
      expect_stored(step, state);
      const Part stored = must(read_index(local_file_system(), folder(step), part(step).save, 0));
      EXPECT_EQ(stored.is_split(), is_split) << "a sound split was given up";
      uint64_t taken = 0;
      for (const DataFile& file : stored.files) {
        taken += file.size;
      }
      EXPECT_LE(taken, (2 * stored.layout.size) + kibibytes(100).count);
      EXPECT_EQ(must(local_file_system().list(folder(step))).size(), stored.files.size() + 1);
    }
  }
  EXPECT_GT(sharing_steps, 30);
}

TEST_F(SharingWrite, KeepsTheFirstIndexWhenAPeerWritesTheSamePartWhole) {
  const RandomState state(1);
  write(1, state);
  for (const int64_t step : {2, 3}) {
    const auto write_as_peer = [&] {
      must(store_.write_part(folder(step), part(step, Author::kPeer), state.image()));
    };
    const bool is_peer_first = step == 3;
    if (is_peer_first) {
      write_as_peer();
    }
    EXPECT_NE(write(step, state).shared, Bytes{});
    write_as_peer();
    EXPECT_EQ(must(read_index(local_file_system(), folder(step), part(step).save, 0)).is_split(),
              !is_peer_first);
    expect_stored(step, state);
  }
}

TEST_F(SharingWrite, LeavesNothingOfADiscardedPartAndSavesOnWithoutIt) {
  const RandomState state(1);
  write(1, state);
  EXPECT_NE(write(2, state).shared, Bytes{});
  store_.discard_part(folder(2), part(2));
  EXPECT_FALSE(std::filesystem::exists(folder(2)));
  write(3, state);
  expect_stored(1, state);
  expect_stored(3, state);
}

TEST_F(SharingWrite, MakesAnIndexThatIsRefusedIfItPointsOutsideItsFiles) {
  const RandomState state(1);
  write(1, state);
  write(2, state);
  const Part sound = must(read_index(local_file_system(), folder(2), part(2).save, 0));
  const auto decode_after = [&](const auto& change) {
    Part changed = sound;
    change(changed);
    return decode_index(
        encode_index(changed.save, 0, changed.items, changed.layout, changed.files));
  };
  EXPECT_TRUE(decode_after([](Part&) {}));
  EXPECT_TRUE(fails(decode_after([](Part& p) { p.layout.records[0].file = 9; }), Code::kCorrupt));
  EXPECT_TRUE(fails(decode_after([](Part& p) { p.files[1].size = 10; }), Code::kCorrupt));
  EXPECT_TRUE(fails(decode_after([](Part& p) { p.files[1].suffix = "/../../other.distcp"; }),
                    Code::kCorrupt));
  EXPECT_TRUE(fails(decode_after([](Part& p) { std::swap(p.files[0].suffix, p.files[1].suffix); }),
                    Code::kCorrupt));
}

class Sharing : public Job {
 protected:
  void expect_all_intact() const {
    for (const Step& step : stored_steps(directory_)) {
      EXPECT_FALSE(step.is_known_damaged);
      EXPECT_TRUE(
          must(Snapshot::open(local_file_system(), step, std::nullopt))->verify({}).empty());
    }
  }
};

TEST_F(Sharing, SurvivesTheStagersDeathAtEveryChange) {
  const Rank rank(node_, {.directory = directory_, .attempt = new_attempt(), .keep = 1}, kElements,
                  kMostlyFrozen);
  must(rank.commit(0, 0));
  int change = 1;
  for (;; ++change) {
    node_.fault(fmt::format("crash {} -", change));
    must(rank.commit(change, static_cast<float>(change)));
    (void)await_queued_writes(node_.stack(), directory_);
    const bool has_crashed = node_.met_fault();
    node_.mend();
    const Step newest = stored_steps(directory_).front();
    EXPECT_EQ(newest.save.step, change);
    EXPECT_TRUE(must(read_manifest(local_file_system(), newest.path)).has_split_parts);
    EXPECT_TRUE(
        must(Snapshot::open(local_file_system(), newest, std::nullopt))->verify({}).empty());
    if (!has_crashed) {
      break;
    }
  }
  EXPECT_GT(change, 15);
}

TEST_F(Sharing, ASnapshotThatGaveBackItsSlotReadsTheSplitPartFromStorage) {
  const Rank rank(node_, {.directory = directory_, .attempt = new_attempt()}, kElements,
                  kMostlyFrozen);
  must(rank.commit(1, 1));
  must(rank.commit(2, 2));
  const Step step = must(list_steps(node_.stack(), local_file_system(), directory_)).steps.front();
  const auto snapshot = must(Snapshot::open(local_file_system(), step, node_.stack()));
  EXPECT_EQ(snapshot->source(), Source::kMemory);
  snapshot->close();
  std::vector<float> frozen(kMostlyFrozen.frozen);
  must(snapshot->read({{{"frozen", reinterpret_cast<std::byte*>(frozen.data())}}}, 0));
  EXPECT_EQ(snapshot->source(), Source::kStorage);
  EXPECT_EQ(std::ranges::count(frozen, OtherTensors::kFrozen), kMostlyFrozen.frozen);
  EXPECT_GT(node_.metric("shared_bytes_total"), 0);
}

TEST_F(Sharing, AWriteThatFailsLeavesNoFileAndHarmsNoEarlierStep) {
  const Rank rank(node_, {.directory = directory_, .attempt = new_attempt()}, kElements,
                  kMostlyFrozen);
  must(rank.commit(1, 1));
  for (const std::string_view fault : {"fail write .distcp", "fail write .json"}) {
    node_.fault(fault);
    EXPECT_FALSE(rank.commit(2, 2));
    must(await_queued_writes(node_.stack(), directory_));
    EXPECT_FALSE(std::filesystem::exists(directory_ / "step-2")) << fault;
  }
  node_.mend();
  must(rank.commit(3, 3));
  EXPECT_GT(node_.metric("shared_bytes_total"), 0);
  expect_all_intact();
}

}  // namespace
}  // namespace stoker::checkpoint
