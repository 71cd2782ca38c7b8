// An error in reading says nothing about a step, so it must never pass for damage.

#include "services/client/checkpoint/snapshot.h"
#include "services/contracts/checkpoint/step_policy.h"
#include "tests/cpp/checkpoint_stager/job.h"

namespace stoker::checkpoint {
namespace {

/// The local file system, in which a run of reads fails with EIO. Nothing may be written.
class FlakyReads final : public FileSystem {
 public:
  /// Counting from 1.
  FlakyReads(int first, int count) : first_(first), count_(count) {}
  [[nodiscard]] bool has_failed() const { return reads_ >= first_; }

  Result<std::unique_ptr<File>> open(const Path& path, OpenMode mode, Caching caching) override {
    STOKER_TRY(read(path));
    return local_file_system().open(path, mode, caching);
  }
  Result<FileInfo> info(const Path& path) override {
    STOKER_TRY(read(path));
    return local_file_system().info(path);
  }
  Result<std::vector<std::string>> list(const Path& path) override {
    STOKER_TRY(read(path));
    return local_file_system().list(path);
  }
  Status make_directories(const Path& path) override { return refuse(path); }
  Status rename(const Path& from, const Path& /*to*/) override { return refuse(from); }
  Status link(const Path& from, const Path& /*to*/) override { return refuse(from); }
  Status remove(const Path& path) override { return refuse(path); }
  Status remove_if_empty(const Path& path) override { return refuse(path); }
  Status sync_directory(const Path& path) override { return refuse(path); }

 private:
  Status read(const Path& path) {
    const int number = ++reads_;
    return number >= first_ && number < first_ + count_ ? system_error(EIO, path.native())
                                                        : Status();
  }
  static Status refuse(const Path& path) { return system_error(EROFS, path.native()); }

  const int first_;
  const int count_;
  int reads_ = 0;
};

class ReadErrors : public Job {
 protected:
  ReadErrors() {
    const Rank rank(node_, {directory_});
    must(rank.commit(1, 1));
    must(rank.commit(2, 2));
    must(rank->close(Ending::kFinished));
  }

  Result<int64_t> open_best(FileSystem& files) const {
    STOKER_ASSIGN(const Listing listing, list_directory(files, directory_, StepNames::kAny));
    STOKER_ASSIGN(const auto candidates, steps_to_try(directory_, {&listing, 1}, 0, {}));
    if (candidates.empty() || candidates[0].problem) {
      return fail(Code::kCorrupt, "the newest step was passed over");
    }
    STOKER_TRY(Snapshot::open(files, candidates[0].step, std::nullopt));
    return candidates[0].step.save.step;
  }
};

TEST_F(ReadErrors, ThatPassAreNeverNoticed) {
  for (int first = 1;; ++first) {
    FlakyReads files(first, 1);
    EXPECT_EQ(must(open_best(files)), 2) << first;
    if (!files.has_failed()) {
      EXPECT_GT(first, 8);
      break;
    }
  }
}

TEST_F(ReadErrors, ThatLastAreRaisedAsTheyAre) {
  for (int first = 1;; ++first) {
    FlakyReads files(first, 4);
    const Result<int64_t> opened = open_best(files);
    if (!files.has_failed()) {
      break;
    }
    EXPECT_TRUE(fails(opened, Code::kStorageError, "Input/output error")) << first;
  }
}

}  // namespace
}  // namespace stoker::checkpoint
