#include <algorithm>
#include <future>

#include "services/contracts/cache/compression.h"
#include "tests/cpp/cache_service/store_fixture.h"

namespace stoker::cache {
namespace {

using testing::eventually;
using testing::fails;
using testing::must;

class CacheRepair : public StoreFixture {
 protected:
  static std::string name(int i) { return fmt::format("k/{:05}", i); }

  void fill(int count, std::size_t size) {
    for (int i = 0; i < count; ++i) {
      put(name(i), noise(i, size));
    }
  }

  /// Fails the test on a wrong value.
  int count_intact(int count, std::size_t size) {
    int intact = 0;
    for (int i = 0; i < count; ++i) {
      if (const auto value = try_get(name(i)); value && *value) {
        EXPECT_TRUE(*value == noise(i, size));
        ++intact;
      }
    }
    return intact;
  }

  bool rebuilt() {
    return eventually(
        [&] { return rebuilds > 0 && !store_manager->rebuilding() && store_manager->health(); });
  }

  Path largest(std::string_view suffix) const {
    const auto files = files_in(folder.path(), suffix);
    return *std::ranges::max_element(files, {}, [](const Path& file) { return file_size(file); });
  }
};

TEST_F(CacheRepair, AWrongValueThatPassesRocksDbsChecksIsStillCaught) {
  const std::string value = noise(1, 5000);
  put("a", value);
  put("b", value);
  {
    const auto opened = store();
    Database::Batch batch(opened->database());
    batch.put(Table::kBlobs, text_of(Digest::of(value).bytes), compress(noise(2, 5000)));
    must(opened->database().write(batch));
  }
  EXPECT_FALSE(get("a").has_value());
  EXPECT_EQ(corrupt, 1);
  put("a", value);
  EXPECT_TRUE(get("a") == value);
  EXPECT_TRUE(get("b") == value);
}

TEST_F(CacheRepair, ALargeWrongValueIsCaughtByItsChecksum) {
  const std::string value = noise(1, 1 << 20);
  std::string wrong = value;
  wrong.back() ^= 1;
  put("a", value);
  EXPECT_TRUE(get("a") == value);
  {
    const auto opened = store();
    Database::Batch batch(opened->database());
    batch.put(Table::kBlobs, text_of(Digest::of(value).bytes), compress(wrong));
    must(opened->database().write(batch));
  }
  EXPECT_FALSE(get("a").has_value());
  EXPECT_EQ(corrupt, 1);
}

TEST_F(CacheRepair, ACorruptFirstValueDoesNotWinOverItsRebuild) {
  put("a", noise(1, 5000));
  must(store()->reclaim());
  flip_byte(largest(".blob"), 2500);
  EXPECT_EQ(put("a", noise(2, 5000)), Store::PutResult::kStored);
  EXPECT_TRUE(get("a") == noise(2, 5000));
}

TEST_F(CacheRepair, ABadIndexBlockLosesOnlyItsOwnEntries) {
  fill(2000, 200);
  must(store()->set_pinned(address(name(1999)), true));
  must(store()->reclaim());
  store_manager.reset();
  const Path index = largest(".sst");
  flip_byte(index, file_size(index) / 2);
  reopen();

  count_intact(2000, 200);
  ASSERT_TRUE(rebuilt());
  const int intact = count_intact(2000, 200);
  EXPECT_GT(intact, 1950);
  EXPECT_LT(intact, 2000);
  EXPECT_EQ(store()->totals().pinned, 1);
  fill(2000, 200);
  EXPECT_EQ(count_intact(2000, 200), 2000);
  EXPECT_EQ(must(local_file_system().list(folder.path())), std::vector<std::string>{"store-v1"});
}

TEST_F(CacheRepair, AnyFileEmptiedHalvedGarbledOrRemovedLeavesAWorkingStore) {
  const std::vector<std::function<void(const Path&)>> harms{
      [](const Path& file) { overwrite(file, ""); },
      [](const Path& file) { resize_file(file, file_size(file) / 2); },
      [](const Path& file) { overwrite(file, std::string(file_size(file), 'x')); },
      [](const Path& file) { remove(file); }};
  for (const std::string_view kind : {".blob", ".sst", ".log", "CURRENT", "MANIFEST", "OPTIONS"}) {
    for (std::size_t harm = 0; harm < harms.size(); ++harm) {
      SCOPED_TRACE(fmt::format("{}, harm {}", kind, harm));
      must(store_manager->wipe());
      fill(10, 3000);
      must(store()->reclaim());
      fill(20, 3000);
      store_manager.reset();
      for (const Path& file : files_in(folder.path())) {
        if (file.filename().native().find(kind) != std::string::npos) {
          harms[harm](file);
        }
      }
      reopen();
      count_intact(20, 3000);
      ASSERT_TRUE(eventually([&] {
        for (int i = 0; i < 20; ++i) {
          (void)offer(name(i), noise(i, 3000));
        }
        return !store_manager->rebuilding() && count_intact(20, 3000) == 20 && store()->reclaim();
      }));
    }
  }
}

TEST_F(CacheRepair, AMissingBlobFileIsFoundThoughNobodyReadsItsValues) {
  put("lost", noise(1, 50'000));
  must(store()->reclaim());
  put("kept", "value");
  store_manager.reset();
  remove(largest(".blob"));
  reopen();
  ASSERT_TRUE(rebuilt());
  EXPECT_EQ(get("kept"), "value");
  EXPECT_EQ(store()->totals().entries, 1);
}

TEST_F(CacheRepair, AStoreDeletedUnderTheDaemonComesBack) {
  fill(5, 3000);
  must(local_file_system().remove(folder.path()));
  EXPECT_FALSE(store()->reclaim());
  put("after", "value");
  reopen();
  EXPECT_EQ(get("after"), "value");
}

TEST_F(CacheRepair, WhereverTheVolumeFillsOldValuesStayAndWritesResume) {
  constexpr std::size_t kSize = 40'000;
  reopen(mebibytes(64));
  int stored = 0;
  // With these amounts of room, the volume fills during a write to the log, during a flush, and
  // while the store is being reopened after a failure.
  for (const std::int64_t room : {0, 10, 30'000, 500'000, 1'200'000, 1'700'000, 2'500'000}) {
    SCOPED_TRACE(room);
    volume.faults().room = room;
    Result<Store::PutResult> written = Store::PutResult::kStored;
    while ((written = offer(name(stored), noise(stored, kSize)))) {
      ++stored;
    }
    EXPECT_TRUE(fails(written, Code::kStorageError, "No space left"));
    for (int attempt = 0; attempt < 2; ++attempt) {
      EXPECT_FALSE(offer("more", noise(0, kSize + 1)));
      EXPECT_EQ(count_intact(stored, kSize), stored);
    }
    EXPECT_FALSE(store_manager->health());

    volume.faults().room = FaultyVolume::kPlenty;
    put(name(stored), noise(stored, kSize));
    ++stored;
    EXPECT_TRUE(eventually([&] { return store_manager->health().ok(); }));
  }
  reopen(mebibytes(64));
  EXPECT_EQ(count_intact(stored, kSize), stored);
  EXPECT_EQ(rebuilds + corrupt, 0);
}

TEST_F(CacheRepair, AStartOnAFullVolumeServesReadsAndTheFirstWinner) {
  fill(5, 3000);
  volume.faults().room = 0;
  reopen();
  EXPECT_EQ(count_intact(5, 3000), 5);
  EXPECT_EQ(put(name(0), "another"), Store::PutResult::kLost);
  volume.faults().room = FaultyVolume::kPlenty;
  EXPECT_EQ(put("new", "value"), Store::PutResult::kStored);
}

TEST_F(CacheRepair, BusyDeletionsAndLateRenamesFailNoPublisher) {
  put("earlier", "value");
  volume.faults().like_nfs = true;
  reopen();
  reopen();
  std::vector<std::future<std::optional<std::string>>> publishers;
  publishers.reserve(8);
  for (int i = 0; i < 8; ++i) {
    publishers.push_back(std::async(std::launch::async, [this, i] {
      put("artifact", noise(i, 600'000));
      return get("artifact");
    }));
  }
  for (auto& publisher : publishers) {
    const auto value = publisher.get();
    EXPECT_TRUE(value && value->size() == 600'000 && value == get("artifact"));
  }
  must(store()->reclaim());
  EXPECT_EQ(get("earlier"), "value");
  EXPECT_GT(volume.faults().refused_deletions, 0);
  EXPECT_GT(volume.faults().hidden_renames, 0);
  EXPECT_EQ(rebuilds, 0);
}

}  // namespace
}  // namespace stoker::cache
