// Fails each change that an import makes to the store, and cuts the power before each.

#include <algorithm>
#include <atomic>
#include <map>

#include "cache_service/store/store_manager.h"
#include "common/process/subprocess.h"
#include "services/client/cache/admin.h"
#include "services/client/cache/export_bundle.h"
#include "tests/cpp/cache_service/samples.h"
#include "tests/cpp/support/disk/simulated_disk.h"
#include "tests/cpp/support/disk/turn.h"
#include "tests/cpp/support/expect.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker::cache {
namespace {

using testing::must;
using testing::SimulatedDisk;
using Values = std::map<std::string, std::string>;

constexpr std::string_view kDirectory = "var/cache";
constexpr Bytes kCap = mebibytes(16);

class ImportAndPowerCut : public ::testing::Test {
 protected:
  ImportAndPowerCut() {
    stack_.programs = program_directory() / "faulty";
    must(local_file_system().replace(
        stack_.home / "stoker.toml",
        bytes_of(fmt::format("[cache]\ndirectory = '{}'\nsize_cap = '{}'\n",
                             disk_.root() / kDirectory, kCap)),
        Durability::kUnsynced));
  }

  Status import(const Values& values) {
    const Path path = stack_.home / "bundle";
    const auto file = must(local_file_system().open(path, OpenMode::kCreate, Caching::kBuffered));
    BundleWriter bundle(*file);
    for (const auto& [name, value] : values) {
      must(bundle.add({{"test", name}, value}));
    }
    must(bundle.finish());
    STOKER_TRY(must(Admin::open(stack_)).import_from(local_file_system(), path, ""));
    return {};
  }

  /// The flush that the import sets off may end after it, and is swept too.
  void await_flush_or_failure(int failing) {
    EXPECT_TRUE(testing::eventually([&] {
      const std::vector<std::string> changes = disk_.changes();
      return (failing > 0 && std::ssize(changes) >= failing) ||
             std::ranges::any_of(changes, [](const std::string& change) {
               return change.starts_with("sync ") && change.find("MANIFEST") != std::string::npos;
             });
    }));
  }

  /// Imports `later_`, and reports the faults in every state that a power cut could leave on disk.
  std::string run(SimulatedDisk::Trial trial) {
    acknowledged_ = false;
    trial.is_acknowledged = [this] { return acknowledged_.load(); };
    disk_.begin(trial);
    acknowledged_ = import(later_).ok();
    disk_.cut("as the import returns");
    if (trial.cut_before_each_change || trial.failing > 0) {
      await_flush_or_failure(trial.failing);
    }
    outcome_ = disk_.end();
    return first_fault(outcome_, [&](const Path& root, bool acknowledged) {
      const Status sound = check_image(root / kDirectory, acknowledged);
      return sound ? "" : sound.error().message;
    });
  }

  Status check_image(const Path& directory, bool acknowledged) const {
    STOKER_ASSIGN(const auto store_manager, StoreManager::open({.directory = directory,
                                                                .size_cap = kCap,
                                                                .files = local_file_system(),
                                                                .clock = clock_}));
    EXPECT_TRUE(testing::eventually([&] { return !store_manager->rebuilding(); }));
    STOKER_ASSIGN(const auto store, store_manager->write());
    std::uint64_t entries = 0;
    for (const Values* values : {&earlier_, &later_}) {
      for (const auto& [name, value] : *values) {
        std::string read;
        STOKER_ASSIGN(const auto found, store->get(address_of({"test", name}), kCap,
                                                   [&](std::string_view bytes) { read = bytes; }));
        if (found.state == Store::Found::State::kMissing) {
          if (acknowledged || values == &earlier_) {
            return fail(Code::kNotFound, "{} is lost", name);
          }
        } else if (++entries; read != value) {
          return fail(Code::kCorrupt, "{} is half-written", name);
        }
      }
    }
    return store->totals().entries == entries ? Status()
                                              : fail(Code::kCorrupt, "the totals are wrong");
  }

  SystemClock clock_;
  std::atomic<bool> acknowledged_ = false;
  testing::TestStack daemons_;
  Stack stack_ = daemons_.stack();
  SimulatedDisk disk_{{stack_.home}};
  SimulatedDisk::Outcome outcome_;
  Values earlier_{{"old/blob", noise(1, 2000)}, {"old/small", "kept"}};
  /// Enough to fill a write buffer, so that the log is switched and blobs are flushed meanwhile.
  Values later_{{"new/1", noise(2, 280 << 10)}, {"new/2", noise(3, 2000)}, {"new/3", "small"}};

  void TearDown() override { daemons_.stop(Daemon::kCache); }
};

TEST_F(ImportAndPowerCut, IntoANewStoreAtAnyPointKeepsWhatWasAcknowledged) {
  earlier_.clear();
  later_.erase("new/1");
  EXPECT_EQ(run({.cut_before_each_change = true}), "");
  EXPECT_TRUE(acknowledged_);
  fmt::print("{} changes, {} images\n", outcome_.changes.size(), outcome_.images.size());
}

TEST_F(ImportAndPowerCut, AtAnyPointKeepsWhatWasAcknowledgedAndOffersNothingTorn) {
  must(import(earlier_));
  EXPECT_EQ(run({.cut_before_each_change = true}), "");
  EXPECT_TRUE(acknowledged_);
  fmt::print("{} changes, {} images\n", outcome_.changes.size(), outcome_.images.size());
}

TEST_F(ImportAndPowerCut, AfterAnyOneChangeFailedLosesNothingAndTheNextImportWorks) {
  int refused = 0;
  // On a busy machine, an earlier import's flush can take failures that were meant for this one.
  // Such a sweep has shown too little, and is made again.
  for (int sweeps = 0; refused <= 4 && sweeps < 5; ++sweeps) {
    refused = 0;
    for (int change = 1;; ++change) {
      must(must(Admin::open(stack_)).sweep({}, Admin::Action::CLEAR_PINNED_TOO));
      must(import(earlier_));
      ASSERT_EQ(run({.failing = change}), "");
      if (outcome_.failed.empty()) {
        break;
      }
      refused += acknowledged_ ? 0 : 1;
      const std::string failed = outcome_.failed;
      ASSERT_EQ(run({}), "") << "following a failure of " << failed;
      ASSERT_TRUE(acknowledged_) << "following a failure of " << failed;
    }
  }
  EXPECT_GT(refused, 4);
}

TEST_F(ImportAndPowerCut, OnADiskThatIgnoresSyncsOfFilesIsSeenToLoseData) {
  must(import(earlier_));
  EXPECT_NE(run({.ignored = testing::kSyncFile}), "");
}

TEST_F(ImportAndPowerCut, OnADiskThatIgnoresSyncsOfDirectoriesIsSeenToLoseData) {
  must(import(earlier_));
  EXPECT_NE(run({.ignored = testing::kSyncDirectory}), "");
}

}  // namespace
}  // namespace stoker::cache
